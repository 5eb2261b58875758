// GGUF's block encodings, read one weight at a time. Repacking and the embedding lookup use these.
//
// In every quantized type,  weight = scale * sub_scale * (level(code) - kZero) + minimum * sub_minimum.
#pragma once
#include "config.cuh"

enum class Scales {
  None,      // the codes are the weights
  Block,     // an f16 scale for 32 weights
  BlockMin,  // and an f16 minimum
  Sub32,     // an f16 scale for 256 weights, times a small integer for each 32
  Sub32Min,  // and a minimum of the same form
  Sub16,     // an f16 scale for 256 weights, times a small integer for each 16
};

INLINE float half_at(const u8* p) { return from_half(*reinterpret_cast<const u16*>(p)); }

// Weights 0-15 of 32 are the low nibbles of 16 bytes, and 16-31 the high ones.
INLINE u32 nibble_of_32(const u8* bytes, int i) { return bytes[i % 16] >> (i / 16 * 4) & 15; }
INLINE u32 bit_of_32(const u8* bytes, int i) { return bytes[i / 8] >> (i % 8) & 1; }

// IQ4's 16 levels plus 128, a byte each: -127 -104 -83 -65 -49 -35 -22 -10 1 13 25 38 53 69 89 113.
constexpr u32 kLevels0 = 0x3f2d1801, kLevels1 = 0x766a5d4f, kLevels2 = 0xa6998d81, kLevels3 = 0xf1d9c5b5;

// The levels of the four codes in the low 16 bits.
INLINE u32 look_up_levels(u32 codes) {
  const u32 low = __byte_perm(kLevels0, kLevels1, codes), high = __byte_perm(kLevels2, kLevels3, codes);
  return __byte_perm(low, high, and_or(codes >> 1, 0x4444, 0x3210));
}

template <int Weights, int Bytes, int Bits, int Zero, Scales Kind, bool Table = false>
struct Block {
  static constexpr int kWeights = Weights, kBytes = Bytes, kBits = Bits, kZero = Zero;
  static constexpr Scales kScales = Kind;
  static constexpr bool kTable = Table;

  static INLINE float scale(const u8* b) { return half_at(b); }
  static INLINE float minimum(const u8* b) { return Kind == Scales::BlockMin ? half_at(b + 2) : 0.0f; }
  static INLINE int sub_scale(const u8*, int) { return 1; }
  static INLINE int sub_minimum(const u8*, int) { return 1; }
};

// Q4_K and Q5_K start alike: scale, minimum, and twelve bytes that hold eight pairs of 6-bit integers.
template <int Bytes, int Bits>
struct KBlock : Block<256, Bytes, Bits, 0, Scales::Sub32Min> {
  static INLINE float minimum(const u8* b) { return -half_at(b + 2); }
  static INLINE int sub_scale(const u8* b, int i) {
    const int j = i / 32;
    return j < 4 ? b[4 + j] & 63 : (b[8 + j] & 15) | (b[j] >> 6 << 4);
  }
  static INLINE int sub_minimum(const u8* b, int i) {
    const int j = i / 32;
    return j < 4 ? b[8 + j] & 63 : (b[8 + j] >> 4) | (b[4 + j] >> 6 << 4);
  }
  static INLINE u32 nibble(const u8* bytes, int i) {
    return bytes[i / 64 * 32 + i % 32] >> (i / 32 % 2 * 4) & 15;
  }
};

template <int Type>
struct Gguf;

template <>
struct Gguf<kQ4_0> : Block<32, 18, 4, 8, Scales::Block> {
  static INLINE u32 code(const u8* b, int i) { return nibble_of_32(b + 2, i); }
};
template <>
struct Gguf<kQ4_1> : Block<32, 20, 4, 0, Scales::BlockMin> {
  static INLINE u32 code(const u8* b, int i) { return nibble_of_32(b + 4, i); }
};
template <>
struct Gguf<kQ5_0> : Block<32, 22, 5, 16, Scales::Block> {
  static INLINE u32 code(const u8* b, int i) { return nibble_of_32(b + 6, i) | bit_of_32(b + 2, i) << 4; }
};
template <>
struct Gguf<kQ5_1> : Block<32, 24, 5, 0, Scales::BlockMin> {
  static INLINE u32 code(const u8* b, int i) { return nibble_of_32(b + 8, i) | bit_of_32(b + 4, i) << 4; }
};
template <>
struct Gguf<kQ8_0> : Block<32, 34, 8, 128, Scales::Block> {
  static INLINE u32 code(const u8* b, int i) { return b[2 + i] ^ 0x80; }
};
template <>
struct Gguf<kQ4_K> : KBlock<144, 4> {
  static INLINE u32 code(const u8* b, int i) { return nibble(b + 16, i); }
};
template <>
struct Gguf<kQ5_K> : KBlock<176, 5> {
  static INLINE u32 code(const u8* b, int i) {
    return nibble(b + 48, i) | (b[16 + i % 32] >> (i / 32) & 1) << 4;
  }
};
template <>
struct Gguf<kQ6_K> : Block<256, 210, 6, 32, Scales::Sub16> {
  static INLINE float scale(const u8* b) { return half_at(b + 208); }
  static INLINE int sub_scale(const u8* b, int i) { return static_cast<signed char>(b[192 + i / 16]); }
  static INLINE u32 code(const u8* b, int i) {
    const int half = i / 128, j = i % 128;
    return (b[half * 64 + j % 64] >> (j / 64 * 4) & 15) | (b[128 + half * 32 + j % 32] >> (j / 32 * 2) & 3)
                                                              << 4;
  }
};
template <>
struct Gguf<kIQ4_NL> : Block<32, 18, 4, 128, Scales::Block, true> {
  static INLINE u32 code(const u8* b, int i) { return nibble_of_32(b + 2, i); }
};
template <>
struct Gguf<kIQ4_XS> : Block<256, 136, 4, 128, Scales::Sub32, true> {
  static INLINE int sub_scale(const u8* b, int i) {
    const int j = i / 32;
    return ((b[4 + j / 2] >> (j % 2 * 4) & 15) | (b[2 + j / 4] >> (j % 4 * 2) & 3) << 4) - 32;
  }
  static INLINE u32 code(const u8* b, int i) { return nibble_of_32(b + 8 + i / 32 * 16, i % 32); }
};

// A float is a block of one weight, all scale.
template <>
struct Gguf<kF16> : Block<1, 2, 16, 0, Scales::None> {};
template <>
struct Gguf<kBF16> : Block<1, 2, 16, 0, Scales::None> {
  static INLINE float scale(const u8* b) {
    return __uint_as_float(u32(*reinterpret_cast<const u16*>(b)) << 16);
  }
};
template <>
struct Gguf<kF32> : Block<1, 4, 16, 0, Scales::None> {
  static INLINE float scale(const u8* b) { return *reinterpret_cast<const float*>(b); }
};

// Weight `col` of a row, as GGUF defines it.
template <class G>
INLINE float dequantize(const u8* row, int col) {
  const u8* b = row + col / G::kWeights * G::kBytes;
  if constexpr (G::kScales == Scales::None) {
    return G::scale(b);
  } else {
    const int i = col % G::kWeights;
    const int level = G::kTable ? look_up_levels(G::code(b, i)) & 255 : G::code(b, i);
    return G::scale(b) * G::sub_scale(b, i) * (level - G::kZero) + G::minimum(b) * G::sub_minimum(b, i);
  }
}

// Calls `use(Gguf<type>{})`. Only the types in the bit set `Types` are compiled; with one, nothing is tested.
template <u32 Types, int Type = 0, class Use>
INLINE void with_type(u32 type, Use use) {
  if constexpr (Types >> Type == 1) {
    use(Gguf<Type>{});
  } else if constexpr (Types >> Type & 1) {
    if (type == Type)
      use(Gguf<Type>{});
    else
      with_type<Types, Type + 1>(type, use);
  } else {
    with_type<Types, Type + 1>(type, use);
  }
}
