// Decides which warp runs next. It is unfair on purpose: a block runs as far ahead of the others as it can,
// and so does a warp within its block, in an order drawn from the seed. A fair schedule hides missing waits.
#include <chrono>
#include <thread>

#include "machine/machine.h"

namespace {

constexpr u32 kWarpsPerCycle = 4;  // issued by each SM, at one cycle a nanosecond
constexpr u64 kSecond = 1'000'000'000;
constexpr u64 kStallNs = kSecond / 2, kDeadlockNs = 300 * kSecond, kLongestLeapNs = kSecond / 100;
constexpr u64 kDeadlockPolls = 2'000'000;      // a shorter loop that sees nothing new may still end by itself
constexpr u64 kHostDeadlockNs = 20 * kSecond;  // of real time, when the host could end the wait

std::unique_ptr<Block> start_block(Launch& launch, u64 index) {
  const Kernel& kernel = *launch.kernel;
  u32 threads = launch.block.volume();
  auto block = std::make_unique<Block>();
  block->index = index;
  block->sm = index % launch.sms;
  block->shared.assign(kernel.dynamic_shared_start + launch.dynamic_shared_bytes, char(kPoison));
  block->warps.resize(block->live_warps = (threads + kLanes - 1) / kLanes);
  Plane poison;
  memset(&poison, kPoison, sizeof poison);
  for (u32 i = 0; Warp& warp : block->warps) {
    warp.registers.assign(kernel.planes, poison);
    warp.local.assign(kLanes * round_up(kernel.local_bytes, 16), char(kPoison));
    warp.banks[Operand::Literals] = const_cast<Plane*>(kernel.literals.data());
    warp.banks[Operand::Registers] = warp.registers.data();
    warp.block = block.get();
    warp.launch = &launch;
    warp.index = i++;
    warp.live = kAllLanes >> (kLanes - std::min<u32>(kLanes, threads - warp.index * kLanes));
    warp.paths = {{0, warp.live}};
  }
  return block;
}

void finish_block(Launch& launch, const Block& block) {
  if (launch.races) launch.races->finish_block(block);
  check_warpgroups_at_exit(block);
  check_register_pool_at_exit(block);
  for (const auto& [address, mbarrier] : block.mbarriers)
    for (const Copy& copy : mbarrier.copies)
      throw Fault{CUDA_ERROR_LAUNCH_FAILED, "copy in flight",
                  "the block exited without waiting for a bulk copy\n  " +
                      launch.describe(block.index, copy.thread, *copy.inst)};
}

// A warp none of whose paths can run will never run again: only its own lanes could free them.
void check_gathering(const Warp& warp) {
  if (warp.at_barrier || warp.paths.empty()) return;
  const Launch& launch = *warp.launch;
  bool barrier = false;
  std::string message = "threads of one warp wait for each other at different instructions";
  for (const Path& path : warp.paths) {
    const Inst& inst = launch.kernel->code[path.pc];
    barrier |= inst.block_barrier;
    message += "\n  " + launch.describe(warp.block->index, warp.thread(first_lane(path.lanes)), inst);
  }
  throw Fault{CUDA_ERROR_LAUNCH_FAILED, barrier ? "divergent barrier" : "deadlock", message};
}

// Runs a block until it stops making progress, or now and then for less. Returns whether anything ran.
bool run_block(Launch& launch, Block& block) {
  std::vector<Warp*> order;
  for (Warp& warp : block.warps) order.push_back(&warp);
  u64 total = 0;
  u32 passes = launch.random.below(4) ? 4096 : 1 + launch.random.below(16);
  for (u32 quiet = 0; passes-- && quiet < 2 && block.live_warps;) {
    u64 before = launch.progress, ran_in_pass = 0;
    launch.random.shuffle(order);
    for (Warp* warp : order) {
      if (warp->at_barrier || !warp->live) continue;
      u32 budget = 64 << launch.random.below(12), ran = run_warp(*warp, budget);
      if (!ran) check_gathering(*warp);
      launch.progress += ran >= budget && !warp->yielded && budget > 4096;  // it is computing something
      ran_in_pass += ran;
      if (std::exchange(launch.ends_turn, false)) return true;
    }
    launch.clock_ns += 1 + ran_in_pass / (kWarpsPerCycle * launch.sms);
    total += ran_in_pass;
    quiet = launch.progress == before ? quiet + 1 : 0;
  }
  return total > 0;
}

std::string what_it_waits_on(const Warp& warp) {
  if (warp.at_barrier) {
    for (const Barrier& barrier : warp.block->barriers)
      if (barrier.warps >> warp.index & 1)
        return format("waits at barrier %td, where %u of %u warps have arrived",
                      &barrier - warp.block->barriers.data(), barrier.arrived,
                      barrier.expected ? barrier.expected : warp.block->live_warps);
  }
  u64 address = warp.last_poll_address;
  if (!address) return "spins";
  if (space_of(address) == Space::Global) {
    const Region* region = warp.launch->memory->find(address, 4);
    return format("spins on global address 0x%lx (%s), which holds %u", address,
                  warp.launch->memory->explain(address).c_str(),
                  region ? *reinterpret_cast<u32*>(region->at(address & ~u64(3))) : 0);
  }
  auto found = warp.block->mbarriers.find(u32(address));
  if (found == warp.block->mbarriers.end()) return format("spins on shared address 0x%x", u32(address));
  const MBarrier& m = found->second;
  return format("waits on the mbarrier at 0x%x, in phase %lu with %d of %u arrivals and %ld bytes pending",
                u32(address), m.phase, m.pending, m.expected, m.transactions);
}

// One line for each instruction that warps wait at.
std::string who_waits(const Launch& launch, const std::vector<std::unique_ptr<Block>>& blocks) {
  std::map<const Inst*, std::vector<const Warp*>> waiting;
  for (const auto& block : blocks)
    for (const Warp& warp : block->warps)
      if (const Inst* inst = warp.at_barrier ? warp.at_barrier : warp.last_poll; inst && warp.live)
        waiting[inst].push_back(&warp);
  std::string text;
  for (const auto& [inst, warps] : waiting) {
    const Warp& warp =
        *std::ranges::min(warps, {}, [](auto* w) { return std::pair(w->block->index, w->index); });
    auto moving = std::ranges::find_if(warp.paths, [](auto& path) { return path.state != Path::Gathering; });
    int lane = first_lane(moving == warp.paths.end() ? warp.live : moving->lanes);
    text += "\n  " + launch.describe(warp.block->index, warp.thread(lane), *inst) + "\n    " +
            what_it_waits_on(warp);
    if (warps.size() > 1) text += format(" (and %zu more warps wait here)", warps.size() - 1);
  }
  return text;
}

// The time that passes while every warp spins: ever longer leaps, so that a kernel's own deadline comes soon.
// A spin on host memory gets real time instead, because the host may yet end it.
u64 idle_time(const Launch& launch, u64 idle_ns) {
  if (!launch.polled_host) return std::min(100 + idle_ns / 64, kLongestLeapNs);
  auto start = std::chrono::steady_clock::now();
  std::this_thread::sleep_for(std::chrono::nanoseconds(std::min<u64>(idle_ns / 16, 500'000)));
  return 100 + std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

void run_launch(Launch& launch) {
  std::vector<std::unique_ptr<Block>> resident;
  if (launch.check_races) launch.races = std::make_unique<RaceChecker>();
  u64 started = 0, idle_ns = 0;
  while (started < launch.grid.volume() || !resident.empty()) {
    while (started < launch.grid.volume() && resident.size() < launch.resident_blocks)
      resident.push_back(start_block(launch, started++));
    launch.random.shuffle(resident);

    u64 before = launch.progress, polls_before = launch.vain_polls;
    bool ran = launch.polled_host = false;
    for (auto& block : resident) {
      ran |= run_block(launch, *block);
      if (!block->live_warps) finish_block(launch, *std::exchange(block, nullptr));
    }
    std::erase(resident, nullptr);

    if (launch.progress != before) {
      idle_ns = launch.vain_polls = 0;
    } else if (!ran || (launch.polled_host ? idle_ns > kHostDeadlockNs
                                           : idle_ns > kDeadlockNs && launch.vain_polls > kDeadlockPolls)) {
      std::string message = "no thread can go on" + who_waits(launch, resident);
      if (u64 queued = launch.grid.volume() - started)
        message += format("\n  %lu more blocks cannot start until these exit", queued);
      throw Fault{CUDA_ERROR_LAUNCH_TIMEOUT, "deadlock", message};
    } else if (launch.vain_polls != polls_before) {
      u64 passed = idle_time(launch, idle_ns);
      if (idle_ns < kStallNs && idle_ns + passed >= kStallNs) launch.on_stall(who_waits(launch, resident));
      idle_ns += passed;
      launch.clock_ns += passed;
    }
  }
}
