// A launch's beginning and end, and the turn from one step to the next.
#pragma once
#include "sample.cuh"

// Every thread of the block calls this, the feeders too.
INLINE void begin_launch(const Launch& launch) {
  Shared& s = shared();
  for (int i = thread_id(); i < kLayers * kRoles + 1; i += blockDim.x) s.matrices[i] = launch.matrices[i];
  if (thread_id() < kRows * kTile) s.sampler.best[thread_id() / kTile][thread_id() % kTile] = 0;
  if (uniform_warp_id() == 0) {
    const int row = lane_id();
    if (row < kWarps) s.feed.consumed[row] = 0;
    if (row == 0) {
      const Counters counters = launch.workspace->counters;
      s.feed.landed = s.feed.finished = s.feed.held = 0;
      s.step.index = 0, s.step.rows = launch.n_rows;
      s.step.epoch = counters.epoch, s.step.barriers = counters.barriers;
    }
    if (row < launch.n_rows) {
      const RowArgs& args = launch.rows[row];
      s.step.source[row] = row, s.step.slot[row] = args.slot, s.step.position[row] = args.position,
      s.step.token[row] = args.token;
    }
  }
  __syncthreads();
}

// One thread reads the host's stop request for the whole grid. Sampling's barrier spreads it.
INLINE void read_stop_request(const Launch& launch) {
  if (block_id() == kBlocks - 1 && thread_id() == kThreads - 1)
    launch.workspace->stop[shared().step.index % 2] = load_from_host(&launch.mailbox->stop) == launch.id;
}

// Sends the step's tokens to the host and makes the sampling rows the next step's rows. Returns whether there
// is one.
INLINE bool end_step(const Launch& launch) {
  Step& step = shared().step;
  if (uniform_warp_id() == 0) {
    const int row = lane_id() % kRows, index = step.index, rows = step.rows;
    const bool live = lane_id() < rows;
    const int source = live ? step.source[row] : 0, slot = step.slot[row], position = step.position[row],
              token = step.token[row];
    const bool samples = live && launch.rows[source].mode != kSilent;
    bool ends = token < 0;
#pragma unroll
    for (int end_token : launch.end_tokens) ends |= token == end_token && launch.rows[source].stops_at_end;
    const u32 samplers = __ballot_sync(kAllLanes, samples);
    const bool last = index + 1 == launch.steps || __any_sync(kAllLanes, samples && ends) ||
                      launch.workspace->stop[index % 2];
    const int next = __popc(samplers & ((1u << row) - 1));

    // A word carries its launch's id, so the host needs no fence and no flag. With no sampling row, one says
    // "done".
    if (block_id() == kBlocks - 1 && (samplers ? samples : lane_id() == 0))
      store_to_host(&launch.mailbox->tokens[index][next], u64(launch.id << 1 | last) << 32 | u32(token));

    __syncwarp();  // the old rows have been read
    if (samples)
      step.source[next] = source, step.slot[next] = slot, step.position[next] = position + 1,
      step.token[next] = token;
    if (lane_id() == 0) {
      ++step.index, ++step.epoch;
      step.rows = __popc(samplers), step.last = last;
    }
  }
  sync_block();
  return !step.last;
}

// Every block read the counters before the step's grid barrier, so one may now write them.
INLINE void end_launch(const Launch& launch) {
  if (thread_id()) return;
  const Step& step = shared().step;
  store_release_shared(&shared().feed.finished, 1);
  if (block_id() == 0) launch.workspace->counters = {step.epoch, step.barriers};
}
