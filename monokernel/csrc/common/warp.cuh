// Reductions within a warp, in an order that never changes.
#pragma once
#include "common/ptx.cuh"
#include "common/types.cuh"

namespace mk {

// Each combines the lanes whose ids differ only in the bits from First up to, but not including, End.
template <int First = 1, int End = 32, class T>
INLINE T warp_sum(T x) {
#pragma unroll
  for (int bit = First; bit < End; bit *= 2) x += __shfl_xor_sync(kAllLanes, x, bit);
  return x;
}

template <int First = 1, int End = 32, class T>
INLINE T warp_max(T x) {
#pragma unroll
  for (int bit = First; bit < End; bit *= 2) x = max(x, __shfl_xor_sync(kAllLanes, x, bit));
  return x;
}

INLINE u32 highest_in_warp(u32 x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, x);
#else
  return warp_max(x);
#endif
}

INLINE u32 warp_or(u32 x) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) x |= __shfl_xor_sync(kAllLanes, x, bit);
  return x;
}

// Lane i gets the sum of all lanes j in its run of `End`, each with the sign (-1)^popcount(i & j % End).
template <int End = 32>
INLINE float warp_hadamard(float x) {
#pragma unroll
  for (int bit = 1; bit < End; bit *= 2) x = __shfl_xor_sync(kAllLanes, x, bit) + (lane_id() & bit ? -x : x);
  return x;
}

// The sum over this lane and those below it.
template <class T>
INLINE T inclusive_sum(T x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, x, distance);
    if (lane_id() >= distance) x += below;
  }
  return x;
}

// The highest of this lane and those below it. A shuffle from before lane 0 returns the lane's own value.
INLINE float inclusive_max(float x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) x = fmaxf(x, __shfl_up_sync(kAllLanes, x, distance));
  return x;
}

// Within one lane, in the order of `warp_sum`.
template <int Count, class Read>
INLINE float tree_sum(Read read, int first = 0) {
  if constexpr (Count == 1)
    return read(first);
  else
    return tree_sum<Count / 2>(read, first) + tree_sum<Count - Count / 2>(read, first + Count / 2);
}

// For a value that every lane has. It tells ptxas that a branch on the value keeps the warp together.
template <class T>
INLINE T uniform(T x) {
  return __shfl_sync(kAllLanes, x, 0);
}

INLINE int count_lanes(bool condition) { return __popc(__ballot_sync(kAllLanes, condition)); }

// The lanes in the mask that lie below `lane`.
INLINE int count_below(u32 mask, int lane) { return __popc(mask & ((1u << lane) - 1)); }

}  // namespace mk
