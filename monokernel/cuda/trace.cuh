// Cycle stamps for each block and stage. With tracing off, none of this is compiled.
#pragma once
#include "block.cuh"

// Written by the first lane of each warp. Every step overwrites the one before.
INLINE void stamp(const Launch& launch, int layer, Stage stage, Moment moment) {
  if constexpr (kTrace) {
    if (lane_id() == 0) launch.trace[block_id()].cycles[layer][stage][moment][warp_id()] = cycle_count();
  }
}

// Pairs this SM's cycle count with the clock that all SMs share, at the start (0) and the end (1) of a step.
INLINE void stamp_clock(const Launch& launch, int which) {
  if constexpr (kTrace) {
    if (thread_id() == 0) {
      launch.trace[block_id()].clock_ns[which] = global_ns();
      launch.trace[block_id()].clock_cycles[which] = cycle_count();
    }
  }
}
