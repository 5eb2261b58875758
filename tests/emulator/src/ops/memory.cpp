// Loads, stores, fences and cache hints.
#include <atomic>

#include "machine/access.h"
#include "ops/lanewise.h"
#include "ops/ordering.h"

namespace {

template <class T>
T read(const char* host) {
  return *reinterpret_cast<const volatile T*>(host);  // one access, since the host may be writing it
}

// Operands: the elements, then the address. The mode is the size of a scalar.
template <class T, int kCount>
void load(Warp& warp, const Inst& inst, Mask lanes) {
  constexpr u32 kBytes = sizeof(T) * kCount;
  Access access(warp, inst, lanes, kBytes, Use::Read);
  access.record(warp, inst, kBytes, inst.mode, Use::Read);
  u32* out[kCount];
  for (int i = 0; i < kCount; ++i) out[i] = warp.cells(inst.op[i]);
  u64 seen = 0;
  for (int lane : Bits{lanes}) {
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
      T value = read<T>(access.host[lane] + i * sizeof(T));
      put(out[i], lane, value);
      seen += value;
    }
  }
  if (inst.order < Order::Relaxed) {
    warp.launch->progress += access.global != 0;
    return;
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  warp.launch->polled_host |= access.host_mapped;
  warp.poll(inst, access.generic[first_lane(lanes)], seen);
}

// A kernel parameter at a fixed offset is the same for all lanes.
template <class T>
void load_parameter(Warp& warp, const Inst& inst, Mask lanes) {
  int lane = first_lane(lanes);
  const char* host = resolve(warp, inst, lane, generic_address(warp, inst, lane, Space::Param, 0), sizeof(T),
                             sizeof(T), Use::Read);
  T value = read<T>(host);
  produce(warp, inst, 0, lanes, [&](int) { return value; });
}

template <class T, int kCount>
void store(Warp& warp, const Inst& inst, Mask lanes) {
  constexpr u32 kBytes = sizeof(T) * kCount;
  Access access(warp, inst, lanes, kBytes, Use::Write);
  access.record(warp, inst, kBytes, inst.mode, Use::Write);
  if (access.global || access.shared) warp.last_store = {&inst, lanes};
  std::atomic_thread_fence(std::memory_order_release);
  bool changed = false;
  for (int i = 0; i < kCount; ++i) {
    const u32* in = warp.cells(inst.op[i]);
    for (int lane : Bits{lanes}) {
      volatile T* cell = reinterpret_cast<T*>(access.host[lane]) + i;
      changed |= *cell != get<T>(in, lane);
      *cell = get<T>(in, lane);
    }
  }
  warp.launch->progress += changed && (access.global || access.shared);
  // Now and then the other blocks get to see one strong store without the next.
  if (inst.flow == Flow::Poll && access.global && warp.launch->races && !warp.launch->random.below(8))
    warp.yielded = warp.launch->ends_turn = true;
}

template <class F>
Handler for_element(Type type, F make) {
  bool is_signed = type.kind == Type::Signed;
  if (type.bits == 8) return is_signed ? make(s8{}) : make(u8{});
  if (type.bits == 16 && !type.pair) return is_signed ? make(s16{}) : make(u16{});
  return for_width(type, make);
}

template <class T, int... kCounts>
Handler transfer(bool is_load, size_t count) {
  Handler run = nullptr;
  ((run = count == kCounts ? (is_load ? load<T, kCounts> : store<std::make_unsigned_t<T>, kCounts>) : run),
   ...);
  return run;
}

void decode_transfer(Decoder& d, bool is_load) {
  Ordering ordering = Ordering::take(d, d.opcode == "ldu" ? Order::NonCoherent : Order::Weak, Scope::Device);
  take_cache_hints(d);
  d.take_one({"v2", "v4", "v8"});
  Type type = d.take_type();
  Decoder::Pointer pointer = d.pointer(is_load, d.take_space());
  std::vector<Arg> elements = type.bits == 128 ? d.halves(!is_load) : d.elements(!is_load);
  u32 scalar_bytes = type.bits / 8 << type.pair;
  if (type.bits == 128) type = kU64;
  std::vector<Operand> values;
  for (const Arg& element : elements) values.push_back(is_load ? d.result(element) : d.source(element, type));
  size_t count = values.size();
  bool uniform =
      is_load && count == 1 && pointer.space == Space::Param && pointer.base.bank == Operand::Literals;
  Handler run = for_element(type, [&]<class T>(T) -> Handler {
    return uniform ? load_parameter<T> : transfer<T, 1, 2, 4, 8>(is_load, count);
  });
  if (!run) d.refuse();
  if (!is_load) values.push_back(pointer.base);
  Inst& inst = is_load ? d.emit(run, values, {pointer.base}) : d.emit(run, {}, values);
  inst.mode = scalar_bytes;
  inst.space = pointer.space;
  inst.address[0] = pointer.at(count);
  ordering.apply(inst);
  if (inst.order >= Order::Relaxed) inst.flow = Flow::Poll;
  if (!is_load) return;
  for (const Arg& element : elements) d.extend(element, type);
}

void fence(Warp& warp, const Inst& inst, Mask lanes) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (auto& races = warp.launch->races) races->fence(warp, inst, lanes);
}

void proxy_fence(Warp& warp, const Inst& inst, Mask lanes) {
  if (auto& races = warp.launch->races) races->proxy_fence(warp, lanes, inst.space);
}

void mbarrier_init_fence(Warp& warp, const Inst&, Mask lanes) {
  if (auto& races = warp.launch->races) races->mbarrier_init_fence(warp, lanes);
}

void decode_fence(Decoder& d) {
  if (d.take("proxy")) {
    d.need_one({"async"});
    Space space = d.take_space();
    d.emit(proxy_fence, {}, {}).space = space;
    return;
  }
  d.take_one({"sc", "gl"});
  Handler run = d.take("mbarrier_init") ? mbarrier_init_fence : fence;
  Ordering::take(d, Order::AcqRel, Scope::Device).apply(d.emit(run, {}, {}));
}

}  // namespace

bool decode_memory(Decoder& d) {
  if (d.opcode == "ld" || d.opcode == "ldu" || d.opcode == "st") {
    decode_transfer(d, d.opcode != "st");
  } else if (d.opcode == "fence" || d.opcode == "membar") {
    decode_fence(d);
  } else if (d.opcode == "prefetch" || d.opcode == "prefetchu") {
    d.take_space(), d.take_one({"L1", "L2"}), take_cache_hints(d);
    d.emit(do_nothing, {}, {});
  } else if (d.opcode == "createpolicy") {
    d.need_one({"fractional", "range"}), d.take_space(), d.take_type(), take_cache_hints(d);
    d.emit(lanewise([](u64 a) { return a; }), {d.result(0)}, {d.literal(0)});
  } else {
    return false;
  }
  return true;
}
