// From a row's router scores to its experts and their weights. Both kernels use this, so they choose alike.
//
// A row's experts are *ranked* by their numbers, and their outputs are added in that order. It does not
// depend on the other rows, and yet a step meets them in that order as it goes through all its rows' experts.
#pragma once
#include "common/ptx.cuh"
#include "common/types.cuh"
#include "common/warp.cuh"
#include "config.cuh"

namespace mk {

// A warp holds a row's scores, with that of expert 32 i + lane in each lane.
constexpr int kLaneExperts = ceil_div(kExperts, 32);

template <class Use>
INLINE void each_own_expert(Use use) {
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i)
    if (const u32 expert = 32 * i + lane_id(); kExperts % 32 == 0 || expert < kExperts) use(i, expert);
}

// The best kChosen. Of scores whose first 24 bits are equal, the lower number wins. Whatever the scores, NaN
// included, that many are chosen.
struct Choices {
  u32 ranks[kLaneExperts];  // from 1, or 0 if it is not chosen
  float weights[kLaneExperts];

  INLINE explicit Choices(const float (&scores)[kLaneExperts]) {
    u32 keys[kLaneExperts] = {}, highest = 0;
    each_own_expert([&](int i, u32 expert) {
      keys[i] = (in_order(scores[i]) & ~255u) | (255 - expert);
      highest = max(highest, in_order(scores[i]));
    });
    const float top = from_order(highest_in_warp(highest));
    u32 last = ~0u;  // the key of the last one chosen, less 1
#pragma unroll
    for (int round = 0; round < kChosen; ++round) {
      u32 best = 0;
#pragma unroll
      for (u32 key : keys) best = max(best, key <= last ? key : 0);
      last = highest_in_warp(best) - 1;
    }
    u32 before = 1;
    float total = 0.0f;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      const bool chosen = keys[i] > last;
      const u32 lanes = __ballot_sync(kAllLanes, chosen);
      ranks[i] = chosen ? before + count_below(lanes, lane_id()) : 0, before += __popc(lanes);
      total += weights[i] = chosen ? fast_exp2((scores[i] - top) * kLog2E) : 0.0f;
    }
    const float scale = fast_reciprocal(warp_sum(total));
#pragma unroll
    for (float& weight : weights) weight *= scale;
  }

 private:
  // Integers that compare as the floats do.
  static INLINE u32 in_order(float x) { return __float_as_uint(x) ^ (__float_as_int(x) >> 31 | 1u << 31); }
  static INLINE float from_order(u32 x) { return __uint_as_float(x ^ (int(~x) >> 31 | 1u << 31)); }
};

}  // namespace mk
