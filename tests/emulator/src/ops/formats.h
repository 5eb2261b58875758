// Narrow floating-point formats, and PTX's rounding modes.
#pragma once

#include <cmath>

#include "ptx/decoder.h"

#if defined(__F16C__)
#include <immintrin.h>
#endif

enum Rounding : u32 { kNearest, kTowardZero, kDown, kUp, kNearestAway };

inline double round_to_integer(double x, Rounding rounding) {
  switch (rounding) {
    case kTowardZero:
      return std::trunc(x);
    case kDown:
      return std::floor(x);
    case kUp:
      return std::ceil(x);
    case kNearestAway:
      return std::round(x);
    default:
      return std::nearbyint(x);
  }
}

// A binary format with IEEE infinities and subnormals.
struct Format {
  int exponent_bits, fraction_bits;

  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  u32 infinity() const { return ((1u << exponent_bits) - 1) << fraction_bits; }
  u32 sign() const { return 1u << (exponent_bits + fraction_bits); }

  double decode(u32 bits) const {
    u32 magnitude = bits & (sign() - 1), exponent = std::max(magnitude >> fraction_bits, 1u) - 1;
    double value = magnitude > infinity()    ? NAN
                   : magnitude == infinity() ? INFINITY
                                             : std::ldexp(magnitude - (exponent << fraction_bits),
                                                          int(exponent) + least_exponent() - fraction_bits);
    return bits & sign() ? -value : value;
  }

  u32 encode(double x, Rounding rounding = kNearest) const {
    if (std::isnan(x)) return sign() - 1;
    u32 negative = std::signbit(x) ? sign() : 0;
    if (std::isinf(x) || x == 0) return negative | (x == 0 ? 0 : infinity());
    int exponent = std::max(std::ilogb(x), least_exponent());
    u64 steps = std::abs(round_to_integer(std::ldexp(x, fraction_bits - exponent), rounding));
    u64 bits = (u64(exponent - least_exponent()) << fraction_bits) + steps;
    bool stays_finite = rounding == kTowardZero || rounding == (negative ? kUp : kDown);
    return negative | u32(std::min<u64>(bits, infinity() - stays_finite));
  }
};

constexpr Format kHalf{5, 10}, kBrain{8, 7}, kSingle{8, 23}, kTensor{8, 10};

// A plane of 16-bit pairs as 64 floats, and back, rounding to nearest.
inline void unpack_halves(const u32* cells, float* out) {
#if defined(__F16C__)
  for (int i = 0; i < kLanes; i += 4)
    _mm256_storeu_ps(out + 2 * i,
                     _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(cells + i))));
#else
  static const auto* table = [] {
    auto* values = new float[1 << 16];
    for (u32 bits = 0; bits < 1 << 16; ++bits) values[bits] = kHalf.decode(bits);
    return values;
  }();
  for (int i = 0; i < 2 * kLanes; ++i) out[i] = table[u16(cells[i / 2] >> i % 2 * 16)];
#endif
}

inline void pack_halves(const float* values, u32* cells) {
#if defined(__F16C__)
  for (int i = 0; i < kLanes; i += 4)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(cells + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(values + 2 * i), _MM_FROUND_TO_NEAREST_INT));
#else
  for (int i = 0; i < kLanes; ++i)
    cells[i] = kHalf.encode(values[2 * i]) | kHalf.encode(values[2 * i + 1]) << 16;
#endif
}

inline void unpack_brains(const u32* cells, float* out) {
  for (int i = 0; i < kLanes; ++i) {
    out[2 * i] = std::bit_cast<float>(cells[i] << 16);
    out[2 * i + 1] = std::bit_cast<float>(cells[i] & 0xffff0000);
  }
}

inline void pack_brains(const float* values, u32* cells) {
  auto round = [](float x) {
    u32 bits = std::bit_cast<u32>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  for (int i = 0; i < kLanes; ++i) cells[i] = round(values[2 * i]) | round(values[2 * i + 1]) << 16;
}

// Makes `inst` compute under a rounding mode other than to nearest.
void apply_rounding(Inst& inst, Rounding rounding);

// Emits the exact conversion of a scalar float to f64, after flushing it if it is a subnormal f32 and
// `flush`.
Operand widen_to_double(Decoder& d, Operand value, Type type, bool flush);
