// Finishes the head vectors that a block's items need: RMSNorm over the head and RoPE for queries and keys,
// and rounding for all. Queries go to shared memory. New keys and values go to the cache, and to shared
// memory too, which spares this step a trip to L2.
#pragma once
#include "attention/kv.cuh"
#include "attention/schedule.cuh"
#include "common/formulas.cuh"
#include "common/handover.cuh"
#include "common/ptx.cuh"
#include "common/shapes.cuh"
#include "common/shared.cuh"
#include "common/sync.cuh"
#include "common/tile.cuh"
#include "common/types.cuh"
#include "common/warp.cuh"
#include "config.cuh"

namespace mk::attention {

// One vector of one row: its `kQueryGroup` queries come first, then its key and its value.
struct HeadVector {
  u32 row = 0, vector = 0;
  float2 x[kLanePairs] = {}, turn[kLanePairs] = {};

  INLINE void begin(const Launch& launch, int layer, u32 task) {
    row = task >> 4, vector = task & 15;
    const u32 rotation = kRotations > 1 ? kRotationOf[layer][vector >= kQueryGroup] : 0;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i)
      turn[i] =
          load_now(launch.rope + (u64(shared().step.position[row]) * kRotations + rotation) * kHeadPairs +
                   lane_id() + 32 * i);
  }

  // Returns zero if every packet that this lane loaded carries the tag.
  INLINE u32 poll(const Launch& launch, u32 kv_head, u32 tag) {
    const u32 head = vector < kQueryGroup ? kv_head * kQueryGroup + vector
                                          : kHeads + (vector - kQueryGroup) * kKvHeads + kv_head;
    const u64* packets = launch.workspace->qkv + (row * kQkvWidth + head * kHeadDim + 2 * lane_id());
    u32 stale = 0;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const ulonglong2 pair = load_relaxed_two(packets + 64 * i);
      x[i] = {__uint_as_float(u32(pair.x)), __uint_as_float(u32(pair.y))};
      stale |= (u32(pair.x >> 32) ^ tag) | (u32(pair.y >> 32) ^ tag);
    }
    return stale;
  }

  // Queries are scaled so that scores are in units of log2.
  INLINE void rotate(const float2 (&norms)[2][kLanePairs]) {
    const bool is_query = vector < kQueryGroup;
    float factor = is_query ? kScoreScale : 1.0f;
    if constexpr (kQkNorm) {
      float squares = 0.0f;
#pragma unroll
      for (const float2& p : x) squares += square_of(p);
      factor *= head_norm_factor(warp_sum(squares));
    }
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i)
      x[i] = rotated(x[i], is_query ? norms[0][i] : norms[1][i], turn[i], factor);
    if constexpr (kQ8) spread_channels();
  }

  // A key's few large channels would set the q8 scale of all the others. An orthogonal Hadamard transform
  // spreads them evenly, and changes no score as long as the query gets it too.
  INLINE void spread_channels() {
    if constexpr (kLanePairs == 2) butterfly(x[0].x, x[1].x), butterfly(x[0].y, x[1].y);
#pragma unroll
    for (float2& p : x) {
      butterfly(p.x, p.y);
      p = {warp_hadamard(p.x) * kHadamardNorm, warp_hadamard(p.y) * kHadamardNorm};
    }
  }

  // As an mma A fragment, whose rows are the batch's queries and whose columns match those of a key fragment.
  INLINE void store_query() const {
    const u32 query = row % kBatchRows * kQueryGroup + vector;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const u32 pair = lane_id() + 32 * i;
      uint4& fragment =
          shared().attention.queries[query / 16][pair / 16 * 2 + pair / 2 % 2][query % 8 * 4 + pair / 4 % 4];
      (&fragment.x)[pair % 2 * 2 + query / 8 % 2] = to_f16x2(x[i].x, x[i].y);
    }
  }

  INLINE void store_key_or_value(const HeadCache& cache, const Schedule& schedule) const {
    const u32 position = shared().step.position[row];
    u8* tile = cache.at(schedule.newest_page[row], position / kTile);
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const u32 pair = lane_id() + 32 * i;
      const CachedPair cached(x[i]);
      shared().attention.newest[row][vector - kQueryGroup][pair] = cached.value;
      if (vector == kQueryGroup)
        cached.store_key(tile, position, pair);
      else
        cached.store_value(tile, position, pair);
    }
  }
};

// The warps take the vectors in turn. Each waits for several at once, since every wait is a trip to L2.
INLINE void stage_heads(const Launch& launch, int layer, u32 kv_head, int batch) {
  constexpr int kRoom = min_of(kHeldVectors, kBatches > 1 ? 3 : 4);  // the loop over batches takes registers
  constexpr int kHeld = min_of(kRoom, ceil_div(kBatchRows * (kQueryGroup + 2), kWarps));
  const Schedule& schedule = schedule_of(layer);
  const u32 tag = layer_tag(layer), end = uniform(schedule.first_task[batch + 1]);
  float2 norms[2][kLanePairs];
#pragma unroll
  for (int i = 0; i < 2 * kLanePairs; ++i)
    norms[i / kLanePairs][i % kLanePairs] =
        kQkNorm ? load_now(launch.head_norms + 2 * layer * kHeadPairs + 32 * i + lane_id())
                : float2{1.0f, 1.0f};

#pragma unroll 1
  for (u32 task = uniform(schedule.first_task[batch] + warp_id()); task < end;) {
    HeadVector held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      if (i == 0 || task + i * kWarps < end) held[i].begin(launch, layer, schedule.tasks[task + i * kWarps]);
    for (SpinLimit<kWaitQkv> spin{launch};; spin.tick()) {
      u32 stale = 0;
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        if (i == 0 || task + i * kWarps < end) stale |= held[i].poll(launch, kv_head, tag);
      if (!kTagged || !__any_sync(kAllLanes, stale)) break;
    }
#pragma unroll 1
    for (int done = 1;; ++done) {
      HeadVector& first = held[0];
      if (__any_sync(kAllLanes, first.vector <= kQueryGroup)) first.rotate(norms);
      if (__any_sync(kAllLanes, first.vector < kQueryGroup))
        first.store_query();
      else
        first.store_key_or_value(HeadCache(launch, layer, kv_head), schedule);
      if ((task += kWarps) >= end || done == kHeld) break;
#pragma unroll
      for (int i = 1; i < kHeld; ++i) held[i - 1] = held[i];
    }
  }
}

}  // namespace mk::attention
