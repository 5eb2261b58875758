// Moves, address conversions and special registers.
#include "ops/lanewise.h"

namespace {

u32 component(Dim3 dim, u32 axis) { return axis == 0 ? dim.x : axis == 1 ? dim.y : dim.z; }

template <class F>
Handler special(F) {
  return [](Warp& warp, const Inst& inst, Mask lanes) {
    produce(warp, inst, 0, lanes, [&](int lane) { return u64(F{}(warp, lane, inst.mode)); });
  };
}

void read_thread_index(Warp& warp, const Inst& inst, Mask lanes) {
  Dim3 block = warp.launch->block;
  u32 first = warp.thread(0);
  if (block.x == block.volume() && inst.mode == 0)
    return produce(warp, inst, 0, lanes, [&](int lane) { return Split{first + lane, 0}; });
  produce(warp, inst, 0, lanes,
          [&](int lane) { return Split{component(block.unflatten(first + lane), inst.mode), 0}; });
}

// A loop on a clock is a spin like any other. Each reading is later than the last.
void read_clock(Warp& warp, const Inst& inst, Mask lanes) {
  u64 now = ++warp.launch->clock_ns >> inst.mode;
  produce(warp, inst, 0, lanes, [&](int) { return now; });
  auto polled = std::pair(warp.last_poll, warp.last_poll_address);
  warp.poll(inst, 0, 0);
  if (polled.first)
    std::tie(warp.last_poll, warp.last_poll_address) = polled;  // it says more than a deadline
}

void pack(Warp& warp, const Inst& inst, Mask lanes) {
  u32 bits = inst.mode & 255, count = inst.mode >> 8;
  u64 mask = (u64(1) << bits) - 1, out[kLanes] = {};
  for (u32 i = 0; i < count; ++i)
    for (int lane = 0; lane < kLanes; ++lane)
      out[lane] |= (warp.cells(inst.op[i + 1])[lane] & mask) << i * bits;
  if (bits * count == 64)
    produce(warp, inst, 0, lanes, [&](int lane) { return out[lane]; });
  else
    produce(warp, inst, 0, lanes, [&](int lane) { return u32(out[lane]); });
}

void decode_mov(Decoder& d, Type type) {
  std::vector<Arg> to = d.elements(0), from = d.elements(1);
  if (type.bits == 128) {
    for (int i : {0, 1})
      d.emit(lanewise([](Split a) { return a; }), {d.result(d.halves(0)[i])}, {d.source(d.halves(1)[i])});
  } else if (from.size() > 1) {
    std::vector<Operand> parts;
    for (const Arg& part : from) parts.push_back(d.source(part));
    Handler run = pack;
    if (parts.size() == 2 && type.bits == 32) run = lanewise([](u16 a, u32 b) { return a | b << 16; });
    if (parts.size() == 2 && type.bits == 64) run = lanewise([](u32 a, u32 b) { return Split{a, b}; });
    d.emit(run, {d.result(0)}, parts).mode = type.bits / parts.size() | parts.size() << 8;
  } else if (to.size() > 1) {
    for (size_t i = 0; i < to.size(); ++i) {
      u32 at = i * type.bits / to.size();
      Handler run = at < 32 ? lanewise([](u32 a, u32 n) { return a >> n % 32; })
                            : lanewise([](Split a, u32 n) { return a.high >> n % 32; });
      d.emit(run, {d.result(to[i])}, {d.source(1), d.literal(at)});
    }
  } else {
    d.emit(for_planes(type, []<class T>(T) { return lanewise([](T a) { return a; }); }), {d.result(to[0])},
           {d.source(from[0], type)})
        .role = Role::Copy;
  }
}

}  // namespace

std::pair<Handler, u32> special_register(std::string_view name) {
  if (name.size() < 4 || name[0] != '%' || (name.size() < 6 && isdigit(name.back()))) return {};
  u32 axis = name.back() - 'x';
  std::string_view stem = name.substr(0, name.find('.'));
  using W = const Warp&;
  if (stem == "%tid") return {read_thread_index, axis};
  if (stem == "%ntid") return {special([](W w, int, u32 a) { return component(w.launch->block, a); }), axis};
  if (stem == "%ctaid" || stem == "%clusterid")
    return {special([](W w, int, u32 a) { return component(w.launch->grid.unflatten(w.block->index), a); }),
            axis};
  if (stem == "%nctaid" || stem == "%nclusterid")
    return {special([](W w, int, u32 a) { return component(w.launch->grid, a); }), axis};
  if (stem == "%cluster_ctaid" || stem == "%cluster_ctarank")
    return {special([](W, int, u32) { return 0; }), 0};
  if (stem == "%cluster_nctaid" || stem == "%cluster_nctarank")
    return {special([](W, int, u32) { return 1; }), 0};
  if (name == "%laneid") return {special([](W, int l, u32) { return l; }), 0};
  if (name == "%warpid") return {special([](W w, int, u32) { return w.index; }), 0};
  if (name == "%smid") return {special([](W w, int, u32) { return w.block->sm; }), 0};
  if (name == "%nsmid") return {special([](W w, int, u32) { return w.launch->sms; }), 0};
  if (name == "%lanemask_eq") return {special([](W, int l, u32) { return 1u << l; }), 0};
  if (name == "%lanemask_lt") return {special([](W, int l, u32) { return (1u << l) - 1; }), 0};
  if (name == "%lanemask_le") return {special([](W, int l, u32) { return (2u << l) - 1; }), 0};
  if (name == "%lanemask_gt") return {special([](W, int l, u32) { return -(2u << l); }), 0};
  if (name == "%lanemask_ge") return {special([](W, int l, u32) { return -(1u << l); }), 0};
  if (name == "%dynamic_smem_size")
    return {special([](W w, int, u32) { return w.launch->dynamic_shared_bytes; }), 0};
  // Cooperative groups find the driver's grid barrier through these two.
  if (name == "%envreg1") return {special([](W w, int, u32) { return w.launch->grid_workspace >> 32; }), 0};
  if (name == "%envreg2") return {special([](W w, int, u32) { return u32(w.launch->grid_workspace); }), 0};
  if (name == "%clock" || name == "%clock64" || name == "%globaltimer" || name == "%globaltimer_lo")
    return {read_clock, 0};
  if (name == "%clock_hi" || name == "%globaltimer_hi") return {read_clock, 32};
  return {};
}

bool decode_move(Decoder& d) {
  if (d.opcode == "mov") {
    decode_mov(d, d.take_type());
  } else if (d.opcode == "cvta") {
    u64 window = window_of(d.take_space());
    if (d.take_type().bits != 64) d.refuse();
    d.emit(lanewise([](Split a, Split b) { return a + b; }), {d.result(0)},
           {d.source(1), d.literal(d.take("to") ? -window : window)});
  } else if (d.opcode == "isspacep") {
    d.emit(lanewise([](u64 a, u32 space) { return space_of(a) == Space(space); }), {d.result(0)},
           {d.source(1), d.literal(u32(d.take_space()))});
  } else {
    return false;
  }
  return true;
}
