// Bounded waiting, and the grid barrier.
#pragma once
#include "block.cuh"

// Counts one wait's polls. The host cannot cancel a kernel, so a wait that outlasts the launch's limit names itself
// and traps, which ends every block. Polls, unlike a clock, stand still while the kernel is preempted.
struct Patience {
  const Launch& launch;
  Wait wait;
  u32 polls = 0;

  INLINE void spend() {
    if (++polls < launch.poll_limit) return;
    store_to_host(&launch.mailbox->stuck, u64(block_id()) << 32 | wait);
    fence_system();
    trap();
  }
};

// Orders every block's earlier accesses before every block's later ones. The counter only rises, and may wrap.
INLINE void sync_grid(const Launch& launch) {
  sync_block();  // this block's accesses come before its arrival
  if (thread_id() == 0) {
    u32* counter = &launch.workspace->barrier;
    const u32 target = shared().step.barriers += kBlocks;
    add_release(counter, 1);
    for (Patience patience{launch, kWaitBarrier}; int(load_relaxed(counter) - target) < 0;) patience.spend();
    load_acquire(counter);
  }
  sync_block();  // and its later ones after the acquire
}

// Ends a stage whose results other blocks read. With tagged hand-over each reader waits for just its own inputs.
INLINE void hand_over(const Launch& launch) {
  if constexpr (!kTagged) sync_grid(launch);
}
