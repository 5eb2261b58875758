// Bounded waiting, and word to the host. Each kernel's config.cuh declares its own `Launch`.
#pragma once
#include "common/ptx.cuh"
#include "common/types.cuh"
#include "config.cuh"

namespace mk {

// Counts one wait's polls. The host cannot cancel a kernel, so a wait that outlasts the launch's limit names
// itself and traps, which ends every block. Polls, unlike a clock, stand still while the kernel is preempted.
template <Wait Reason>
struct SpinLimit {
  const Launch& launch;
  u32 polls = 0;

  INLINE void tick() {
    // The producers wait whenever the consumers do. They hold out longer, so that the cause is the one named.
    if (++polls / (Reason == kWaitRing ? 64 : 1) >= launch.poll_limit)
      report_and_trap<Reason>(&launch.mailbox->stuck);
  }
};

// One thread's part in a grid barrier, for its block: it arrives, and then waits for the counter to reach
// `target`. The counter only rises, and may wrap.
INLINE void arrive(u32* counter) { add_release(counter, 1); }
INLINE void wait_for_arrivals(const Launch& launch, const u32* counter, u32 target) {
  for (SpinLimit<kWaitBarrier> spin{launch}; int(load_relaxed(counter) - target) < 0;) spin.tick();
  load_acquire(counter);
}

// A packet carries its launch's id, so the host needs no fence and no flag.
INLINE void send_to_host(const Launch& launch, u64* packet, u32 value) {
  store_to_host(packet, u64(launch.id) << 32 | value);
}

}  // namespace mk
