// How one lane's 32-bit words hold the small integers that its f16 registers are made from.
//
// A code that is masked where it lies is a valid f16: up to bit 10, the pattern x stands for x / 2^24. So a
// register, which has a code in each half, costs one AND, and a rotation if its codes lie higher. The place
// value at which they then stand is their *step*.
//
// Each layout here numbers its registers from 0, and provides
//
//   words(n)                    the words that hold the first n registers
//   kPeriod, step(r)            the registers after which the layout repeats, and register r's step
//   get<r>(words, above)        register r, ORed with `above`
//   put(words, r, both)         its inverse, into words that start as zero
#pragma once
#include "common/ptx.cuh"
#include "common/types.cuh"
#include "gemm/gguf.cuh"

namespace mk::gemm {

constexpr u32 in_both_halves(u32 x) { return x * 0x00010001; }

// Codes of under 8 bits. Even registers have theirs at bit EvenAt, and odd ones at OddAt. Where those are
// neighbours, one rotation serves two registers.
//
// Codes are never split while a half has room for a whole one. The bits left over lie at another place in
// each word, so that selecting them from a few words makes one more word of whole codes. With 5 bits:
//
//   bit      15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
//   word 0    2  2  2  2  1  1  1  1  1  0  0  0  0  0  *  2     the register that each bit belongs to
//   word 1    5  5  5  4  4  4  4  4  3  3  3  3  3  *  5  5
//   ...
//   word 4   13 13 13 13 13 12 12 12 12 12  * 14 14 14 14 14     the five * are register 15
template <int Bits, int EvenAt, int OddAt>
struct Fields {
  static constexpr int kWhole = 16 / Bits, kSpare = 16 % Bits;
  static constexpr int kWords = Bits / (Bits & -Bits), kPeriod = 16 * kWords / Bits;

  static constexpr int words(int registers) { return ceil_div(registers, kPeriod) * kWords; }
  static constexpr int step(int r) { return 1 << (r % 2 ? OddAt : EvenAt); }

  template <int R>
  static INLINE u32 get(const u32* words, u32 above = 0) {
    constexpr int kFirst = R / kPeriod * kWords, r = R % kPeriod, kRotation = rotation(r);
    constexpr u32 kMask = in_both_halves(((1 << Bits) - 1) * step(r));
    u32 word = words[kFirst + r / kWhole % kWords];
    if constexpr (r >= kWhole * kWords)
      static_for<kWords, 1>([&](auto i) { word = select_bits(spare_bits(i), words[kFirst + i], word); });
    if constexpr (kRotation) word = rotate_right(word, kRotation);
    return (word & kMask) | above;
  }

  static INLINE void put(u32* words, int r, u32 both) {
    words += r / kPeriod * kWords, r %= kPeriod;
    both = rotate_left(both, rotation(r));
    if (r < kWhole * kWords) return void(words[r / kWhole] |= both);
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] |= both & spare_bits(i);
  }

 private:
  static constexpr int spare_at(int word) { return EvenAt + (word - 1) * kSpare & 15; }
  static constexpr u32 spare_bits(int word) {
    const u32 bits = (1 << kSpare) - 1 << spare_at(word);
    return in_both_halves((bits | bits >> 16) & 0xffff);
  }
  static constexpr int rotation(int r) {
    const int at = r < kWhole * kWords ? spare_at(r / kWhole + 1) + r % kWhole * Bits
                                       : spare_at(0) + (r - kWhole * kWords) * Bits;
    return at - (r % 2 ? OddAt : EvenAt) & 15;
  }
};

// Codes of 8 bits, which a byte permute takes from anywhere.
struct Bytes {
  static constexpr int kPeriod = 2;
  static constexpr int words(int registers) { return ceil_div(registers, 2); }
  static constexpr int step(int) { return 1; }

  template <int R>
  static INLINE u32 get(const u32* words, u32 above = 0) {
    return permute(words[R / 2], above, R % 2 ? 0x5352 : 0x5150);
  }
  static INLINE void put(u32* words, int r, u32 both) {
    words[r / 2] |= (both | both >> 8) << 16 >> (r % 2 ? 0 : 16);
  }
};

// IQ4's codes, which stand for the bytes of a table.
struct Levels : LevelTables {
  static constexpr int kPeriod = 4;
  static constexpr int words(int registers) { return ceil_div(registers, 4); }
  static constexpr int step(int) { return 1; }

  template <int R>
  INLINE u32 get(const u32* words) const {
    const u32 levels = look_up(words[R / 4] >> R / 2 % 2 * 16);
    return Bytes::get<R % 2>(&levels);
  }
  static INLINE void put(u32* words, int r, u32 both) {
    words[r / 4] |= ((both | both >> 12) & 255) << r % 4 * 8;
  }
};

// MXFP4's codes. With its sign at bit 15 and the rest at bits 11 to 9, a code is an f16 as it stands. Only
// two such patterns fit in a half, so the other two registers share the shifts that assemble theirs.
//
//   bit        15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
//   register   s0  2  2  2  0  0  0 s2 s1  3  3  3  1  1  1 s3
struct Microfloats {
  static constexpr int kPeriod = 4;
  static constexpr int words(int registers) { return ceil_div(registers, 4); }
  static constexpr int step(int) { return 1; }

  template <int R>
  static INLINE u32 get(const u32* words) {
    u32 word = words[R / 4];
    if constexpr (R % 4 >= 2) word = select_bits(kSigns, word << 7, word >> 3);
    return word << R % 2 * 8 & in_both_halves(0x8e00);
  }
  static INLINE void put(u32* words, int r, u32 both) {
    both >>= r % 2 * 8;
    words[r / 4] |= r % 4 < 2 ? both : (both & kSigns) >> 7 | (both & ~kSigns) << 3;
  }

 private:
  static constexpr u32 kSigns = 0x80808080;
};

// Powers of two, of which only an f16's high byte is stored.
struct Exponents : Bytes {
  template <int R>
  static INLINE u32 get(const u32* words) {
    return permute(words[R / 2], 0, R % 2 ? 0x3424 : 0x1404);
  }
  static INLINE void put(u32* words, int r, u32 both) {
    Bytes::put(words, r, both >> 8 & in_both_halves(255));
  }
};

// Registers that are stored as they are.
struct Halves {
  static constexpr int kPeriod = 1;
  static constexpr int words(int registers) { return registers; }
  static constexpr int step(int) { return 1; }

  template <int R>
  static INLINE u32 get(const u32* words) {
    return words[R];
  }
  static INLINE void put(u32* words, int r, u32 both) { words[r] = both; }
};

}  // namespace mk::gemm
