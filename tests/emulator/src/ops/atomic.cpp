// atom and red. One host thread runs all warps, so a plain read and write is atomic among them.
#include "machine/access.h"
#include "ops/formats.h"
#include "ops/lanewise.h"
#include "ops/ordering.h"

namespace {

// Operands: the old value, the address, the operand, and cas's replacement.
template <class T, class F>
void update(Warp& warp, const Inst& inst, Mask lanes) {
  using Raw = std::conditional_t<sizeof(T) == 8, u64, std::conditional_t<sizeof(T) == 4, u32, u16>>;
  Access access(warp, inst, lanes, sizeof(T), Use::Update);
  access.record(warp, inst, sizeof(T), sizeof(T), Use::Update);
  u64 seen = 0;
  bool changed = false;
  for (int lane : Bits{lanes}) {
    volatile Raw* cell = reinterpret_cast<Raw*>(access.host[lane]);
    Raw old = *cell;
    Raw now = std::bit_cast<Raw>(T(F{}(std::bit_cast<T>(old), get<T>(warp.cells(inst.op[2]), lane),
                                       get<T>(warp.cells(inst.op[3]), lane))));
    if (now != old) *cell = now, changed = true;
    put(warp.cells(inst.op[0]), lane, old);
    seen += old;
  }
  warp.launch->progress += changed;
  if (changed || inst.flow != Flow::Poll) return;
  warp.launch->polled_host |= access.host_mapped;
  warp.poll(inst, access.generic[first_lane(lanes)], seen);
}

template <class F>
Handler on_integer(Type type, F) {
  return for_integer(type, []<class T>(T) -> Handler { return update<T, F>; });
}

template <class T, class F>
Handler on(F) {
  return update<T, F>;
}

template <const Format& kFormat>
Handler add_narrow(bool pair) {
  static constexpr auto add = [](u16 a, u16 b) {
    return kFormat.encode(kFormat.decode(a) + kFormat.decode(b));
  };
  if (!pair) return on<u16>([](u16 a, u16 b, u16) { return add(a, b); });
  return on<u32>([](u32 a, u32 b, u32) { return add(a, b) | add(a >> 16, b >> 16) << 16; });
}

Handler operation(Decoder& d, Type type) {
  if (type.bits == 128) return nullptr;
  if (type.is_float()) {
    d.need_one({"add"}), d.take("noftz");
    if (type.bits == 16)
      return type.kind == Type::BFloat ? add_narrow<kBrain>(type.pair) : add_narrow<kHalf>(type.pair);
    auto add = [](auto a, auto b, auto) { return a + b; };
    return type == kF32 ? on<float>(add) : on<double>(add);
  }
  switch (d.need_one({"add", "and", "or", "xor", "min", "max", "exch", "cas", "inc", "dec"})) {
    case 0:
      return on_integer(type, [](auto a, auto b, auto) { return a + b; });
    case 1:
      return on_integer(type, [](auto a, auto b, auto) { return a & b; });
    case 2:
      return on_integer(type, [](auto a, auto b, auto) { return a | b; });
    case 3:
      return on_integer(type, [](auto a, auto b, auto) { return a ^ b; });
    case 4:
      return on_integer(type, [](auto a, auto b, auto) { return std::min(a, b); });
    case 5:
      return on_integer(type, [](auto a, auto b, auto) { return std::max(a, b); });
    case 6:
      return on_integer(type, [](auto, auto b, auto) { return b; });
    case 7:
      return on_integer(type, [](auto a, auto b, auto c) { return a == b ? c : a; });
    case 8:
      return on<u32>([](u32 a, u32 b, u32) { return a >= b ? 0 : a + 1; });
    default:
      return on<u32>([](u32 a, u32 b, u32) { return a == 0 || a > b ? b : a - 1; });
  }
}

}  // namespace

bool decode_atomic(Decoder& d) {
  if (d.opcode != "atom" && d.opcode != "red") return false;
  bool returns = d.opcode == "atom", compares = d.has("cas");
  Ordering ordering = Ordering::take(d, Order::Relaxed, Scope::Device);
  take_cache_hints(d);
  Type type = d.take_type();
  Decoder::Pointer pointer = d.pointer(returns, d.take_space());
  Handler run = operation(d, type);
  if (!run) d.refuse();
  Inst& inst =
      d.emit(run, {returns ? d.result(0) : d.temporary()},
             {pointer.base, d.source(1 + returns, type), compares ? d.source(3, type) : d.literal(0)});
  inst.space = pointer.space;
  inst.address[0] = pointer.at(1);
  inst.flow = returns ? Flow::Poll : Flow::Plain;
  ordering.apply(inst);
  return true;
}
