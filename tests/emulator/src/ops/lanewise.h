// Makes a handler from a scalar lambda. The lambda's signature gives the operand types, and the compiler
// vectorises the loop over lanes. Inactive lanes are computed too, so a lambda must be safe on any input.
#pragma once

#include <type_traits>

#include "machine/machine.h"
#include "ptx/decoder.h"

// A 64-bit value left as its two planes, which vectorises far better than u64 where it will do.
struct Split {
  u32 low, high;
  Split operator+(Split b) const { return {low + b.low, high + b.high + (low + b.low < low)}; }
  Split operator-(Split b) const { return {low - b.low, high - b.high - (low < b.low)}; }
};

template <class T>
inline T get(const u32* cells, int lane) {
  if constexpr (std::is_same_v<T, Split>)
    return {cells[lane], cells[kLanes + lane]};
  else if constexpr (std::is_same_v<T, bool>)
    return cells[lane] & 1;
  else if constexpr (sizeof(T) == 8)
    return std::bit_cast<T>(u64(cells[kLanes + lane]) << 32 | cells[lane]);
  else if constexpr (sizeof(T) == 4)
    return std::bit_cast<T>(cells[lane]);
  else
    return T(cells[lane]);
}

template <class T>
inline void put(u32* cells, int lane, T value) {
  if constexpr (std::is_same_v<T, Split>) {
    cells[lane] = value.low;
    cells[kLanes + lane] = value.high;
  } else if constexpr (sizeof(T) == 8) {
    cells[lane] = std::bit_cast<u64>(value);
    cells[kLanes + lane] = std::bit_cast<u64>(value) >> 32;
  } else if constexpr (sizeof(T) == 4) {
    cells[lane] = std::bit_cast<u32>(value);
  } else {
    cells[lane] = value;
  }
}

// Writes the active lanes of one plane. The vectors are spelled out because the compiler would copy in
// narrower ones than it computes in, and a load that spans two fresh stores stalls.
inline void commit(u32* cells, const u32* values, Mask lanes) {
  typedef u32 Eight __attribute__((vector_size(32), aligned(4)));
  constexpr Eight kBit = {1, 2, 4, 8, 16, 32, 64, 128};
  auto* to = reinterpret_cast<Eight*>(cells);
  auto* from = reinterpret_cast<const Eight*>(values);
  if (lanes == kAllLanes) {
    to[0] = from[0], to[1] = from[1], to[2] = from[2], to[3] = from[3];
    return;
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) to[i] = (kBit & lanes >> 8 * i) != 0 ? from[i] : to[i];
}

// Sets operand `index` of the active lanes to `value(lane)`.
template <class F>
inline void produce(Warp& warp, const Inst& inst, int index, Mask lanes, F value) {
  using T = decltype(value(0));
  alignas(64) u32 out[2 * kLanes];
  for (int lane = 0; lane < kLanes; ++lane) put<T>(out, lane, value(lane));
  u32* cells = warp.cells(inst.op[index]);
  commit(cells, out, lanes);
  if constexpr (sizeof(T) == 8) commit(cells + kLanes, out + kLanes, lanes);
}

template <class F, class R, class... A, size_t... I>
Handler lanewise(R (F::*)(A...) const, std::index_sequence<I...>) {
  return [](Warp& warp, const Inst& inst, Mask lanes) {
    const u32* in[] = {warp.cells(inst.op[I + 1])...};
    produce(warp, inst, 0, lanes, [&](int lane) { return F{}(get<A>(in[I], lane)...); });
  };
}

template <class F, class R, class... A>
constexpr auto parameter_indices(R (F::*)(A...) const) {
  return std::index_sequence_for<A...>{};
}

template <class F>
Handler lanewise(F) {
  return lanewise(&F::operator(), parameter_indices(&F::operator()));
}

// These call `make` with a zero of the C++ type that stands for `type`. Null if there is none.
template <class F>
Handler for_width(Type type, F make) {
  return type.bits == 64 ? make(u64{}) : make(u32{});
}

template <class F>
Handler for_planes(Type type, F make) {
  return type.bits == 64 ? make(Split{}) : make(u32{});
}

template <class F>
Handler for_integer(Type type, F make) {
  bool is_signed = type.kind == Type::Signed;
  if (type.bits == 16) return is_signed ? make(s16{}) : make(u16{});
  if (type.bits == 32) return is_signed ? make(s32{}) : make(u32{});
  if (type.bits == 64) return is_signed ? make(s64{}) : make(u64{});
  return nullptr;
}

inline void do_nothing(Warp&, const Inst&, Mask) {}
