// The packed form of weights, and its decoder. A *unit* is 16 outputs by 256 inputs: sixteen mmas for one
// warp.
//
// With g = lane / 4 and t = lane % 4, a lane holds the *low* row g and the *high* row g + 8, and of each
// *group* of 32 inputs the eight from 8t on. Those are four *pairs*; pair n of the unit's 32 is one register
// of each row.
//
//   codes    4 * bits words a lane, as 16-byte loads:   [word / 4][lane][word % 4]
//   scales   up to 16 words for each g, likewise:        [word / 4][g][word % 4]
//   supers   K-quants' f16 scales, then their minima:    [g]
//
// A code masked where it lies is a valid f16: up to bit 10, the pattern x stands for x / 2^24. So a register
// costs one AND and one f16 FMA, code * scale + offset, which rounds once. Each half of a code word holds
//
//   bit    15 14 13 12 11 | 10  9  8  7 |  6  5  4  3 |  2  1  0
//          the next pair  |  high row   |   low row   | the next pair, after a rotation by 8
//
// 5- and 6-bit codes keep their top four bits so. Their lowest bits follow in words of their own, placed to
// land just under the nibbles after one rotation. The place value of a code's lowest bit is its *step*.
//
// In types with supers the FMA applies only the integer sub-scale, and the super multiplies the f32 sum.
// Their minima go through mmas of their own: rounded into the offset, they would shift whole groups of
// weights.
//
// Scales are stored times a power of two for the matrix, the *gain*, which lifts them to the top of f16's
// range so that the products do not underflow. `Unit::kUndo` and `magnitude` take both factors out of the f32
// sums.
#pragma once
#include "gguf.cuh"

constexpr int kTile = 16, kUnitCols = 256, kGroups = 8;
constexpr u32 kMinimaTypes = 1 << kQ4_K | 1 << kQ5_K;
constexpr u32 kLowNibbles = 0x00780078, kHighNibbles = 0x07800780;

// A matrix's table entry is an f32 power of two at most its largest scale, with the type in the lowest byte.
INLINE u32 type_of(u32 entry) { return entry & 255; }
INLINE float magnitude(u32 entry) { return __uint_as_float(entry & 0x7f800000); }
INLINE float gain(u32 entry) { return __uint_as_float(0x7f000000 - (entry & 0x7f800000)) * 0x1p14f; }

template <class G>
struct Unit {
  static constexpr Scales kScales = G::kScales;
  static constexpr bool kFloat = kScales == Scales::None;
  static constexpr bool kNibbles = G::kBits < 8 && !G::kTable;
  static constexpr int kExtraBits = kNibbles ? G::kBits - 4 : 0;
  static constexpr int kLowStep = kNibbles ? 8 >> kExtraBits : 1, kHighStep = kNibbles ? 16 * kLowStep : 1;
  static constexpr float kUndo = 0x1p-14f * (kFloat ? 1.0f : G::kWeights == 256 ? 0x1p24f / 32 : 0x1p24f);

  static constexpr int kCodeWords = 4 * G::kBits;
  static constexpr int kScaleWords = kFloat                        ? 0
                                     : kScales == Scales::BlockMin ? 16
                                     : kScales == Scales::Sub32    ? 4
                                                                   : 8;
  static constexpr int kSupers = kScales == Scales::Sub32Min ? 2 : G::kWeights == 256 ? 1 : 0;
  static constexpr int kScalesAt = kCodeWords * 128, kSupersAt = kScalesAt + kScaleWords * 32;
  static constexpr int kBytes = kSupersAt + kSupers * 32;

  // Where the `quad`-th four scale words of g lie. With scales for every 16 inputs, half of g's lanes read
  // each.
  static constexpr int scales_at(int g, int quad) {
    return kScalesAt + (kScales == Scales::Sub16 ? 2 * g + quad : 8 * quad + g) * 16;
  }

  // Where pair n keeps its lowest bits, and the rotation that puts them under its nibbles.
  static constexpr int kPairsPerExtraWord = kExtraBits ? 8 / kExtraBits : 8;
  static constexpr int extra_word(int n) { return 16 + n / kPairsPerExtraWord; }
  static constexpr int extra_rotation(int n) {
    constexpr int kNear = kPairsPerExtraWord / 2;
    return n % kNear * kExtraBits + n / kNear % 2 * 8;
  }
  static constexpr u32 kLowExtras = (8 - kLowStep) * 0x00010001, kHighExtras = kLowExtras << 4;
};

// Turns a unit in shared memory into mma operands. Unroll over the groups in order: call `enter`, then
// `weights`.
template <class G>
struct Decoder {
  using U = Unit<G>;
  const u8* lane_codes;
  u32 codes[U::kCodeWords], scales[16];
  half2 supers[2] = {};
  half2 scale, offset = 0;  // of the current group: the low row's, then the high row's

  INLINE explicit Decoder(const u8* unit) : lane_codes(unit + lane_id() * 16) {
    const int g = lane_id() / 4;
    if constexpr (U::kScales == Scales::Sub16) {
      load(scales, unit, U::scales_at(g, lane_id() / 2 % 2));
    } else {
#pragma unroll
      for (int word = 0; word < U::kScaleWords; word += 4)
        load(scales + word, unit, U::scales_at(g, word / 4));
    }
#pragma unroll
    for (int i = 0; i < U::kSupers; ++i)
      supers[i] = *reinterpret_cast<const half2*>(unit + U::kSupersAt + i * 32 + g * 4);
  }

  INLINE void enter(int group) {
    if constexpr (G::kBits >= 8) {
      load_codes(group * G::kBits / 2, G::kBits / 2);
    } else {
      if (group % 2 == 0) load_codes(2 * group, 4);
      if (U::kExtraBits && 4 * group % (4 * U::kPairsPerExtraWord) == 0)
        load_codes(U::extra_word(4 * group), 4);
    }
    if constexpr (U::kSupers) {
      // 0x6400 + x is the f16 1024 + x, and the bytes are stored plus 128. This is 32 (1152 + x) - 32 * 1152.
      scale = half2_fma(spread(scales[group / 2], group % 2, 0x64646464), 0x50005000, 0xf880f880);
    } else if constexpr (!U::kFloat) {
      scale = scales[group];
    }
    if constexpr (U::kScales == Scales::BlockMin)
      offset = scales[8 + group];
    else if constexpr (G::kZero)
      offset = half2_mul(scale, 0x80008000 | G::kZero * U::kLowStep | G::kZero * U::kHighStep << 16);
  }

  // The A operand that multiplies a group's inputs by its sub-minima, in both of its mmas.
  INLINE uint4 minima(int group) const {
    const half2 m = half2_sub(spread(scales[4 + group / 2], group % 2, 0x64646464), 0x64006400);
    return {both_first(m), both_second(m), both_first(m), both_second(m)};
  }

  // The A operand of mma j, from 0 to 15.
  INLINE uint4 weights(int j) const {
    if constexpr (U::kFloat) {
      return {codes[4 * j], codes[4 * j + 1], codes[4 * j + 2], codes[4 * j + 3]};
    } else {
      const uint2 first = pair(2 * j), second = pair(2 * j + 1);
      return {low_row(first.x), high_row(first.y), low_row(second.x), high_row(second.y)};
    }
  }

 private:
  // Bytes 2 * which and 2 * which + 1 of a word, each under a byte of `above`.
  static INLINE half2 spread(u32 word, int which, u32 above) {
    return __byte_perm(word, above, which ? 0x4342 : 0x4140);
  }

  static INLINE void load(u32* words, const u8* base, int at) {
    const uint4 v = *reinterpret_cast<const uint4*>(base + at);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  }
  INLINE void load_codes(int first, int count) {
#pragma unroll
    for (int word = first; word < first + count; word += 4) load(codes + word, lane_codes, word * 128);
  }

  // The codes of pair n times their steps, as subnormals: the low row's, then the high row's.
  INLINE uint2 pair(int n) const {
    if constexpr (U::kNibbles) {
      const u32 word = rotate_right(codes[n / 2], n % 2 * 8);
      const uint2 nibbles = {word & kLowNibbles, word & kHighNibbles};
      if constexpr (U::kExtraBits == 0) {
        return nibbles;
      } else {
        const u32 extras = rotate_right(codes[U::extra_word(n)], U::extra_rotation(n));
        return {and_or(extras, U::kLowExtras, nibbles.x), and_or(extras, U::kHighExtras, nibbles.y)};
      }
    } else {
      const u32 bytes = G::kTable ? look_up_levels(codes[n / 2] >> n % 2 * 16) : codes[n];
      return {spread(bytes, 0, 0), spread(bytes, 1, 0)};
    }
  }
  INLINE half2 low_row(half2 x) const { return half2_fma(x, both_first(scale), both_first(offset)); }
  INLINE half2 high_row(half2 x) const { return half2_fma(x, both_second(scale), both_second(offset)); }
};

// A unit decoded into 64 registers ahead of its use. It stands in for its decoder, in types that have no
// sub-minima.
struct DecodedUnit {
  uint4 operands[2 * kGroups];
  half2 supers[2];

  template <class G>
  INLINE void decode(Decoder<G> decoder) {
    supers[0] = decoder.supers[0];
#pragma unroll
    for (int j = 0; j < 2 * kGroups; ++j) {
      if (j % 2 == 0) decoder.enter(j / 2);
      const uint4 a = decoder.weights(j);
      operands[j] = {pinned(a.x), pinned(a.y), pinned(a.z), pinned(a.w)};
    }
  }
  INLINE void enter(int) const {}
  INLINE uint4 weights(int j) const { return operands[j]; }
};
