// Operations across the lanes of a warp. The interpreter runs them once all member lanes are present.
#include "ops/lanewise.h"

namespace {

enum ShuffleMode : u32 { kUp, kDown, kButterfly, kIndex };

// Operands: value, in-range predicate; source, lane or distance, clamp and segment mask, members.
template <ShuffleMode kMode>
void shuffle(Warp& warp, const Inst& inst, Mask lanes) {
  const u32 *a = warp.cells(inst.op[2]), *b = warp.cells(inst.op[3]), *c = warp.cells(inst.op[4]);
  const u32* members = warp.cells(inst.op[5]);
  u32 value[kLanes], valid[kLanes];
  for (s32 lane = 0; lane < kLanes; ++lane) {
    s32 step = b[lane] & 31, segment = c[lane] >> 8 & 31;
    s32 first = lane & segment, limit = first | (c[lane] & 31 & ~segment);
    s32 from = kMode == kUp          ? lane - step
               : kMode == kDown      ? lane + step
               : kMode == kButterfly ? lane ^ step
                                     : first | (step & ~segment);
    valid[lane] = kMode == kUp ? from >= limit : from <= limit;
    from = valid[lane] ? from : lane;
    value[lane] = a[from] | (((lanes & members[lane]) >> from & 1) - 1);  // an absent lane gives poison
  }
  commit(warp.cells(inst.op[0]), value, lanes);
  commit(warp.cells(inst.op[1]), valid, lanes);
}

enum VoteMode : u32 { kAll, kAny, kUniform, kBallot };

void vote(Warp& warp, const Inst& inst, Mask lanes) {
  const u32 *p = warp.cells(inst.op[1]), *members = warp.cells(inst.op[2]);
  Mask ayes = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) ayes |= (p[lane] & 1) << lane;
  produce(warp, inst, 0, lanes, [&](int lane) -> u32 {
    Mask voters = members[lane] & lanes, yes = ayes & voters;
    return inst.mode == kBallot ? yes
           : inst.mode == kAny  ? yes != 0
                                : yes == voters || (inst.mode == kUniform && !yes);
  });
}

// Operands: mask, all-equal predicate; value, members. The mode is 1 for match.all.
template <class T>
void match(Warp& warp, const Inst& inst, Mask lanes) {
  const u32 *a = warp.cells(inst.op[2]), *members = warp.cells(inst.op[3]);
  u32 equal[kLanes] = {}, all[kLanes] = {};
  for (int lane : Bits{lanes}) {
    for (int other : Bits{members[lane] & lanes})
      equal[lane] |= Mask(get<T>(a, lane) == get<T>(a, other)) << other;
    all[lane] = equal[lane] == (members[lane] & lanes);
    if (inst.mode && !all[lane]) equal[lane] = 0;
  }
  commit(warp.cells(inst.op[0]), equal, lanes);
  commit(warp.cells(inst.op[1]), all, lanes);
}

template <class T, class F>
Handler reduction(F) {
  return [](Warp& warp, const Inst& inst, Mask lanes) {
    const u32 *a = warp.cells(inst.op[1]), *members = warp.cells(inst.op[2]);
    for (Mask rest = lanes; rest;) {
      Mask group = members[first_lane(rest)] & rest;
      T total = a[first_lane(group)];
      for (int lane : Bits{group & (group - 1)}) total = F{}(total, T(a[lane]));
      produce(warp, inst, 0, group, [&](int) { return total; });
      rest &= ~group;
    }
  };
}

Handler decode_reduction(Decoder& d) {
  int op = d.need_one({"add", "min", "max", "and", "or", "xor"});
  auto make = [&]<class T>(T) {
    if (op == 1) return reduction<T>([](T a, T b) { return std::min(a, b); });
    if (op == 2) return reduction<T>([](T a, T b) { return std::max(a, b); });
    return op == 0   ? reduction<u32>(std::plus<>())
           : op == 3 ? reduction<u32>(std::bit_and<>())
           : op == 4 ? reduction<u32>(std::bit_or<>())
                     : reduction<u32>(std::bit_xor<>());
  };
  return d.need_one({"s32", "u32", "b32"}) == 0 ? make(s32{}) : make(u32{});
}

void elect(Warp& warp, const Inst& inst, Mask lanes) {
  const u32* members = warp.cells(inst.op[2]);
  produce(warp, inst, 1, lanes, [&](int lane) { return u32(lane == first_lane(members[lane] & lanes)); });
  produce(warp, inst, 0, lanes, [&](int lane) { return u32(first_lane(members[lane] & lanes)); });
}

void active_mask(Warp& warp, const Inst& inst, Mask lanes) {
  produce(warp, inst, 0, lanes, [&](int) { return lanes; });
}

// The last argument names the members. `with_predicate` results are written d|p, where p is optional.
Inst& emit_collective(Decoder& d, Handler run, bool with_predicate, Type type = kU32) {
  d.need_one({"sync"});
  std::vector<Operand> results, sources;
  for (const Arg& result : d.elements(0)) results.push_back(d.result(result));
  if (with_predicate && results.size() == 1) results.push_back(d.temporary());
  for (size_t i = 1; i < d.arg_count(); ++i) sources.push_back(d.source(i, i == 1 ? type : kU32));
  Inst& inst = d.emit(run, results, sources);
  inst.flow = Flow::Collective;
  inst.members = results.size() + sources.size() - 1;
  return inst;
}

}  // namespace

bool decode_warp(Decoder& d) {
  if (d.opcode == "shfl") {
    constexpr Handler kShuffles[] = {shuffle<kUp>, shuffle<kDown>, shuffle<kButterfly>, shuffle<kIndex>};
    d.take_type();
    emit_collective(d, kShuffles[d.need_one({"up", "down", "bfly", "idx"})], true);
  } else if (d.opcode == "vote") {
    d.take_type();
    emit_collective(d, vote, false, kPred).mode = d.need_one({"all", "any", "uni", "ballot"});
  } else if (d.opcode == "match") {
    emit_collective(d, d.take_type().bits == 64 ? match<u64> : match<u32>, true).mode =
        d.need_one({"any", "all"});
  } else if (d.opcode == "redux") {
    emit_collective(d, decode_reduction(d), false);
  } else if (d.opcode == "elect") {
    emit_collective(d, elect, true);
  } else if (d.opcode == "activemask") {
    d.emit_simple(active_mask, d.take_type());
  } else {
    return false;
  }
  return true;
}
