// Scores as integers that order as the floats do, and the Gumbel noise that turns an argmax into a draw.
#pragma once
#include "stages.cuh"

INLINE u32 to_key(float x) {
  const u32 bits = __float_as_uint(x + 0.0f);  // -0 becomes +0
  return bits ^ (bits >> 31 ? 0xffffffffu : 0x80000000u);
}
INLINE float from_key(u32 key) { return __uint_as_float(key ^ (key >> 31 ? 0x80000000u : 0xffffffffu)); }

// The highest *bid* has the best score and, among equals, the lowest token. A non-finite logit outbids
// everything.
constexpr u64 kNonFiniteBid = ~0ull;
INLINE u64 to_bid(float score, int token) { return u64(to_key(score)) << 32 | ~u32(token); }
INLINE int token_of(u64 bid) { return bid == kNonFiniteBid ? -1 : ~u32(bid); }

constexpr u64 kGolden = 0x9E3779B97F4A7C15ull;
INLINE u64 split_mix(u64 z) {
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return z ^ z >> 31;
}

// As runtime/device.py defines it. The winners have the smallest u, which a float resolves finely.
INLINE float noisy_score(const RowArgs& row, int position, int token, float logit) {
  const u64 key = split_mix(row.seed + kGolden * u32(position + 1));
  const u32 bits = split_mix(key + kGolden * u32(token + 1)) >> 32;
  const float u = fminf((bits + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
  return fmaf(logit, row.inverse_temperature, -logf(-log1pf(-u)));
}

// A token's probability over the likeliest one's, in fixed point: integer sums are the same in any order.
INLINE u64 mass_of(const RowArgs& row, float logit, float top) {
  return __float2ull_rn(fast_exp2(fmaf(logit - top, row.inverse_temperature * kLog2E, 41.0f)));
}
