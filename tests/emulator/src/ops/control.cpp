// Branches, calls, barriers and traps.
#include "machine/access.h"
#include "ops/lanewise.h"

namespace {

enum BarrierMode : u32 { kSync, kArrive, kCount, kAll, kAny };

// Threads that return early need not come to a barrier. Those that went on into the code after it have
// skipped it.
void check_not_skipped(const Block& block, const Barrier& barrier) {
  const Inst* store = block.last_store_before_exit.inst;
  if (!store || barrier.expected || barrier.first->anywhere) return;
  const Launch& launch = *block.warps[0].launch;
  const Kernel& kernel = *launch.kernel;
  if (!reaches(kernel, *barrier.first, *store) || reaches(kernel, *store, *barrier.first)) return;
  const Warp& waiting = block.warps[first_lane(barrier.warps)];
  waiting.fault(*barrier.first, first_lane(waiting.live), CUDA_ERROR_ILLEGAL_INSTRUCTION, "divergent barrier",
                "some threads went past a barrier that others wait at\n  " +
                    launch.describe(block.index, block.last_store_before_exit.thread, *store));
}

void release_if_full(Block& block, Barrier& barrier) {
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : block.live_warps)) return;
  check_not_skipped(block, barrier);
  Mask woken = 0;
  for (int index : Bits{barrier.warps}) {
    Warp& warp = block.warps[index];
    if (!warp.at_barrier || warp.barrier != &barrier) continue;
    const Inst& inst = *std::exchange(warp.at_barrier, nullptr);
    woken |= 1u << index;
    u32 outcome = inst.mode == kCount ? barrier.votes
                  : inst.mode == kAll ? barrier.votes == barrier.voters
                                      : barrier.votes > 0;
    if (inst.mode >= kCount) produce(warp, inst, 0, warp.live, [&](int) { return outcome; });
  }
  if (auto& races = block.warps[0].launch->races)
    races->release_barrier(block, &barrier - block.barriers.data(), woken);
  barrier = {};
}

// Operands: the reduction's result; barrier number, thread count (0 for the whole block), predicate.
void block_barrier(Warp& warp, const Inst& inst, Mask lanes) {
  u32 id = warp.cells(inst.op[1])[warp.leader], threads = warp.cells(inst.op[2])[warp.leader];
  Block& block = *warp.block;
  auto diverge = [&](const std::string& what) {
    warp.fault(inst, warp.leader, CUDA_ERROR_ILLEGAL_INSTRUCTION, "divergent barrier", what);
  };
  if (id >= block.barriers.size() || threads % kLanes)
    diverge(format("there is no barrier %u of %u threads", id, threads));
  Barrier& barrier = block.barriers[id];
  if (barrier.arrived) {
    bool same_count =
        barrier.expected == threads / kLanes ||
        ((!barrier.expected || !threads) && barrier.expected + threads / kLanes == block.warps.size());
    // An aligned barrier for the whole block, which is what __syncthreads is, must be one instruction.
    bool same_place =
        barrier.first == &inst || threads || barrier.expected || inst.anywhere || barrier.first->anywhere;
    if (!same_count || !same_place)
      diverge(format("threads meet at barrier %u %s\n  ", id,
                     same_count ? "in different places" : "with different counts") +
              warp.launch->describe(block.index, first_lane(barrier.warps) * kLanes, *barrier.first));
    if (barrier.warps >> warp.index & 1)
      diverge(format("a warp arrives twice at barrier %u before it completes", id));
  } else {
    barrier.first = &inst;
    barrier.expected = threads / kLanes;
  }
  if (auto& races = warp.launch->races) races->arrive_at_barrier(warp, lanes, id);
  ++barrier.arrived;
  barrier.warps |= 1u << warp.index;
  if (inst.mode >= kCount)
    for (int lane : Bits{lanes}) ++barrier.voters, barrier.votes += get<bool>(warp.cells(inst.op[3]), lane);
  if (inst.mode != kArrive) warp.at_barrier = &inst, warp.barrier = &barrier;
  release_if_full(block, barrier);
}

void warp_barrier(Warp& warp, const Inst& inst, Mask lanes) {
  if (!warp.launch->races) return;
  // Lanes that wait at another instruction hold no mask in this one's operand; they are in the leader's.
  const u32* members = warp.cells(inst.op[0]);
  for (int lane = warp.leader; lanes; lane = first_lane(lanes)) {
    Mask group = (members[lane] | 1u << lane) & lanes;
    warp.launch->races->sync_warp(warp, group);
    lanes &= ~group;
  }
}

void decode_barrier(Decoder& d) {
  if (d.take("warp")) {
    d.need_one({"sync"});
    Inst& inst = d.emit(warp_barrier, {}, {d.source(0)});
    inst.flow = Flow::Collective;
    inst.members = 0;
    inst.anywhere = true;
    return;
  }
  d.take("cta");
  bool aligned = d.take("aligned") || d.opcode == "bar", reduces = d.take("red");
  u32 mode = reduces ? kCount + d.need_one({"popc", "and", "or"}) : d.need_one({"sync", "arrive"});
  if (reduces) d.take_type();
  Operand threads = d.arg_count() > 1 + 2u * reduces ? d.source(1 + reduces) : d.literal(0);
  Operand vote = reduces ? d.source(d.arg_count() - 1, kPred) : d.literal(0);
  Inst& inst = d.emit(block_barrier, {reduces ? d.result(0) : d.temporary()},
                      {d.source(size_t(reduces)), threads, vote});
  inst.flow = Flow::Collective;
  inst.mode = mode;
  inst.anywhere = !aligned && !reduces;
  inst.block_barrier = true;
}

void trap(Warp& warp, const Inst& inst, Mask lanes) {
  warp.fault(inst, first_lane(lanes), CUDA_ERROR_LAUNCH_FAILED, "trap", "the kernel executed a trap");
}

// The virtual clock already leaps while all warps wait, so a sleep only lets others run.
void sleep(Warp& warp, const Inst&, Mask) { warp.yielded = true; }

// Reads a lane's memory for the two library calls below.
struct Reader {
  Warp& warp;
  const Inst& inst;
  int lane;

  template <class T>
  T at(u64 generic) const {
    return *reinterpret_cast<T*>(resolve(warp, inst, lane, generic, sizeof(T), sizeof(T), Use::Read));
  }
  u64 argument(int index) const { return at<u64>(window_of(Space::Local) + warp.cells(inst.op[index])[0]); }
  std::string string(u64 generic) const {
    std::string text;
    while (char c = at<char>(generic++)) text += c;
    return text;
  }
};

void print(Warp& warp, const Inst& inst, Mask lanes) {
  for (int lane : Bits{lanes}) {
    Reader in{warp, inst, lane};
    std::string pattern = in.string(in.argument(0)), text;
    u64 values = in.argument(1);
    auto next = [&]<class T>(T) {
      return in.at<T>((values = round_up(values, sizeof(T)) + sizeof(T)) - sizeof(T));
    };
    for (size_t i = 0; i < pattern.size(); ++i) {
      size_t end = pattern[i] == '%' ? pattern.find_first_not_of("-+ #.0123456789lh", i + 1) : pattern.npos;
      if (end == pattern.npos) {
        text += pattern[i];
        continue;
      }
      std::string spec = pattern.substr(i, end - i + 1);
      char kind = pattern[i = end];
      if (kind == 's')
        text += format(spec.c_str(), in.string(next(u64{})).c_str());
      else if (strchr("aAeEfFgG", kind))
        text += format(spec.c_str(), next(0.0));
      else if (!strchr("cdiouxXp", kind))
        text += kind;
      else if (kind == 'p' || spec.find('l') != spec.npos)
        text += format(spec.c_str(), next(u64{}));
      else
        text += format(spec.c_str(), next(u32{}));
    }
    fputs(text.c_str(), stdout);
  }
  fflush(stdout);
}

void fail_assertion(Warp& warp, const Inst& inst, Mask lanes) {
  Reader in{warp, inst, first_lane(lanes)};
  warp.fault(inst, in.lane, CUDA_ERROR_ASSERT, "trap", "assertion failed: " + in.string(in.argument(0)));
}

// call (results), name, (arguments); either list may be absent.
void decode_call(Decoder& d) {
  size_t callee = d.arg(0).kind == Arg::List;
  const std::string& name = d.arg(callee).name;
  std::vector<Arg> arguments = d.arg_count() > callee + 1 ? d.elements(callee + 1) : std::vector<Arg>{};
  if (d.emit_call(name, callee ? d.elements(0) : std::vector<Arg>{}, arguments)) return;
  if (name != "vprintf" && name != "__assertfail") d.refuse("calls to " + name + " are not implemented");
  d.emit(name == "vprintf" ? print : fail_assertion, {},
         {d.literal(d.address_of(arguments.at(0).name)), d.literal(d.address_of(arguments.at(1).name))});
}

}  // namespace

void release_barriers(Block& block) {
  for (Barrier& barrier : block.barriers) release_if_full(block, barrier);
}

bool decode_control(Decoder& d) {
  std::string_view op = d.opcode;
  if (op == "bra" || op == "brx" || op == "call" || op == "ret") d.take("uni");
  if (op == "bra")
    d.emit_branch(d.arg(0).name);
  else if (op == "brx" && d.take("idx"))
    d.emit_switch(d.source(0), d.arg(1).name);
  else if (op == "call")
    decode_call(d);
  else if (op == "ret")
    d.emit_return();
  else if (op == "exit")
    d.emit(nullptr, {}, {}).flow = Flow::Exit;
  else if (op == "bar" || op == "barrier")
    decode_barrier(d);
  else if (op == "trap" || op == "brkpt")
    d.emit(trap, {}, {});
  else if (op == "nanosleep" && d.take("u32"))
    d.emit(sleep, {}, {}).flow = Flow::Poll;
  else if (op != "pmevent")  // only a profiler would see it
    return false;
  return true;
}
