// The arithmetic that merges a query's splits.
//
// It is a fold from the first split to the last, so a kernel that meets the splits one by one can do it as it
// goes. Weights are relative to the running *maximum*, the highest log so far rounded up to an integer. When
// that rises, the sums shrink by a power of two, which is exact.
#pragma once
#include "common/ptx.cuh"
#include "common/types.cuh"
#include "config.cuh"

namespace mk::attention {

constexpr float kNoScore = -1e30f;  // finite, so that differences of it are too

// The maximum and the total before the first split. A sink is a score that weighs no value.
struct FoldStart {
  float maximum = kNoScore, total = 0.0f;

  INLINE FoldStart(const Launch& launch, u32 layer, u32 head) {
    if constexpr (kSinks) {
      const float sink = __ldg(launch.offsets[layer].sinks + head);
      maximum = ceilf(sink), total = fast_exp2(sink - maximum);
    }
  }
};

// What one split does to the running sums.
struct FoldStep {
  float shrink, weight;

  // From the log2 of its softmax weight, and the maxima before this split and with it.
  static INLINE FoldStep of(float log_weight, float before, float maximum) {
    // Adding 2^23 leaves an integer in the lowest bits, and an exponent field of 0 makes a zero.
    return {__uint_as_float(__float_as_uint(fmaxf(before - maximum, -127.0f) + (0x1p23f + 127)) << 23),
            fast_exp2(log_weight - maximum)};
  }

  INLINE float next_total(float total) const { return fmaf(total, shrink, weight); }
  INLINE float next_sum(float sum, float value) const { return fmaf(weight, value, sum * shrink); }
};

}  // namespace mk::attention
