// The model's pointwise formulas. Both kernels use these, so that they round alike.
#pragma once
#include "common/ptx.cuh"
#include "common/types.cuh"
#include "config.cuh"

namespace mk {

// silu(gate) * up, or gpt-oss's clamped form of it. A NaN passes these comparisons, as it would not fminf.
INLINE float swiglu(float gate, float up) {
  if constexpr (kClampLimit > 0) {
    gate = gate > kClampLimit ? kClampLimit : gate;
    up = (fabsf(up) > kClampLimit ? copysignf(kClampLimit, up) : up) + 1.0f;
  }
  return gate * up * fast_reciprocal(1.0f + fast_exp2(gate * (kGateSlope * -kLog2E)));
}

INLINE float square_of(float2 pair) { return fmaf(pair.x, pair.x, pair.y * pair.y); }
INLINE float head_norm_factor(float squares) { return fast_rsqrt(fmaf(squares, 1.0f / kHeadDim, kRmsEps)); }

// A pair of a query or a key, with its norm's weights, RoPE's {cos, sin} and the whole head's factor.
INLINE float2 rotated(float2 x, float2 weight, float2 turn, float factor) {
  const float a = x.x * weight.x, b = x.y * weight.y;
  return {fmaf(a, turn.x, -b * turn.y) * factor, fmaf(a, turn.y, b * turn.x) * factor};
}

// A step of a Hadamard transform, and the factor that makes a whole head's orthogonal: 1 / sqrt(kHeadDim).
INLINE void butterfly(float& a, float& b) {
  const float sum = a + b;
  b = a - b, a = sum;
}
constexpr float kHadamardNorm = kHeadDim == 64 ? 0.125f : 0.08838834764831845f;

}  // namespace mk
