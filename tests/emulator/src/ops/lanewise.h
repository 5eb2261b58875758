// Makes a handler from a scalar lambda. The lambda's signature gives the operand types, and the compiler
// vectorises the loop over lanes. Inactive lanes are computed too, so a lambda must be safe on any input.
#pragma once

#include <type_traits>

#include "machine/machine.h"
#include "ptx/decoder.h"

template <class T>
inline T get(const u32* cells, int lane) {
  if constexpr (std::is_same_v<T, bool>)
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
  if constexpr (sizeof(T) == 8) {
    cells[lane] = std::bit_cast<u64>(value);
    cells[kLanes + lane] = std::bit_cast<u64>(value) >> 32;
  } else if constexpr (sizeof(T) == 4) {
    cells[lane] = std::bit_cast<u32>(value);
  } else {
    cells[lane] = value;
  }
}

[[gnu::noinline]] inline void blend(u32* __restrict cells, const u32* __restrict values, Mask lanes) {
  for (u32 lane = 0; lane < kLanes; ++lane) {
    u32 take = -(lanes >> lane & 1);
    cells[lane] = (values[lane] & take) | (cells[lane] & ~take);
  }
}

// Writes the active lanes of one plane.
inline void commit(u32* cells, const u32* values, Mask lanes) {
  if (lanes != kAllLanes) return blend(cells, values, lanes);
  for (int lane = 0; lane < kLanes; ++lane) cells[lane] = values[lane];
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
Handler for_integer(Type type, F make) {
  bool is_signed = type.kind == Type::Signed;
  if (type.bits == 16) return is_signed ? make(s16{}) : make(u16{});
  if (type.bits == 32) return is_signed ? make(s32{}) : make(u32{});
  if (type.bits == 64) return is_signed ? make(s64{}) : make(u64{});
  return nullptr;
}

inline void do_nothing(Warp&, const Inst&, Mask) {}
