// The packed form of weights, and its decoder. A *unit* is 16 outputs by 256 inputs: sixteen mmas for one
// warp. A row's last unit may be *short*, with 64, 128 or 192 inputs.
//
// With g = lane / 4 and t = lane % 4, a lane holds the *low* row g and the *high* row g + 8, and of each
// *group* of 32 inputs the eight from 8t on. Those are eight registers of two inputs each, the low row's and
// the high row's in turn. A unit has up to four sections, whose words fields.cuh lays out:
//
//   codes    for each lane, those registers
//   scales   for each g, a register {low row, high row} for each group, then one for its minimum, if any.
//            K-quants keep their integer sub-scales here. Where those cover 16 inputs, each g has two readers
//   minima   for each lane, a centred type's sub-minima for groups 2t and 2t + 1, in place of those above
//   supers   for each g, a K-quant's f16 scales, then its minima
//
// A weight costs half an AND and half an f16 FMA, code * scale + offset, which rounds once. A K-quant first
// multiplies each sub-scale by its super, which rounds too.
//
// In Q4_K and Q5_K a weight is the difference of two such products, each about twice its size, so their
// roundings would triple its error. These types are *centred*: a weight is (code - the middle code) * scale,
// and one more mma for the unit multiplies what that leaves of each group, its *centre*, by its inputs' sum.
//
// So every type decodes to plain f16 weights, and an mma's sums need no scaling until they are complete. The
// weights are those of the file divided by one power of two for the matrix, the *matrix scale*, which lifts
// the scales to the top of f16's range so that the products do not underflow.
#pragma once
#include "common/ptx.cuh"
#include "common/tile.cuh"
#include "common/types.cuh"
#include "config.cuh"
#include "gemm/fields.cuh"

namespace mk::gemm {

// The bytes of the largest unit among a set of types.
constexpr int largest_unit(u32 types, int type = 0) {
  return types >> type ? max_of(types >> type & 1 ? kUnitBytes[type] : 0, largest_unit(types, type + 1)) : 0;
}

// A matrix's table entry is its scale as an f32, with the type in the lowest byte.
INLINE u32 type_of(u32 entry) { return entry & 255; }
INLINE float matrix_scale_of(u32 entry) { return __uint_as_float(entry & 0x7f800000); }

// The same number of words for each of several readers, as 16-byte loads: [word / 4][reader][word % 4].
struct Section {
  int start, words, readers;

  constexpr int end() const { return start + 4 * words * readers; }
  constexpr int width(int word) const { return min_of(4, words - word / 4 * 4); }
  constexpr int at(int reader, int word) const {
    return start + 4 * (word / 4 * 4 * readers + reader * width(word) + word % 4);
  }
  INLINE u32 own_reader() const { return lane_id() / (32 / readers); }
};

template <class G>
struct Unit {
  static constexpr bool kFloat = G::kBits == 16, kSupers = G::kSubBits > 0;

  // Codes stand as high as they can, and next to each other where two fit.
  static constexpr int kHighAt = 11 - G::kBits, kLowAt = kHighAt >= G::kBits ? kHighAt - G::kBits : 3;
  using Integers = conditional_t<G::kTable, Levels,
                                 conditional_t<G::kBits == 8, Bytes, Fields<G::kBits, kLowAt, kHighAt>>>;
  using Codes = conditional_t<kFloat, Halves, conditional_t<G::kMicro, Microfloats, Integers>>;
  // Bytes are the quickest to read, but would add 4% or more to the smallest types.
  using Scales =
      conditional_t<!kSupers, conditional_t<G::kMicro, Exponents, Halves>,
                    conditional_t<G::kBits >= 4, Bytes, Fields<G::kSubBits, 2, G::kSubBits == 4 ? 6 : 2>>>;
  static constexpr bool kCentred = kSupers && G::kMinima && G::kScaled == 32;
  static constexpr bool kOffsets = G::kMinima && !kCentred;
  static constexpr int kZero = kCentred ? 1 << G::kBits - 1 : G::kZero;
  static constexpr int kPerGroup = kFloat ? 0 : 1 + kOffsets;  // registers of scales

  // The steps of sub-scales and sub-minima. Sub-scales without minima are signed, and are stored plus 128.
  static constexpr int kSubStep = kSupers && G::kSubBits < 8 ? 4 : 1;
  static constexpr int kMinimumStep = max_of(kSubStep, Scales::step(1));

  // With the matrix scale at 1: what a stored scale of 1 gives to a code of 1, and a stored minimum of 1.
  static constexpr float scale_unit(int high) {
    return kFloat ? 1.0f : G::kMicro ? 0x1p-14f : 0x1p-24f * Codes::step(high) * kSubStep;
  }
  static constexpr float kMinimumUnit = kSupers ? 0x1p-24f * kMinimumStep : 1.0f;
  // Stored scales and minima are under twice these, which keeps every step of the decoder within f16.
  static constexpr float kTopScale = kFloat ? 0x1p14f : !kSupers ? 0x1p15f : G::kMinima ? 0x1p5f : 0x1p8f;
  static constexpr float kTopMinimum = 0x1p14f;

  static constexpr Section codes(int groups) { return {0, Codes::words(8 * groups), 32}; }
  static constexpr Section scales(int groups) {
    return {codes(groups).end(), Scales::words(kPerGroup * groups), 8 * 32 / G::kScaled};
  }
  static constexpr Section minima(int groups) { return {scales(groups).end(), kCentred, 32}; }
  static constexpr Section supers(int groups) {
    return {minima(groups).end(), kSupers * (1 + G::kMinima), 8};
  }
  static constexpr int bytes(int groups = kGroups) { return supers(groups).end(); }
};

// Whether any of a set of types is centred.
template <u32 Types, int Type = 0>
constexpr bool any_centred() {
  if constexpr (Types >> Type == 0)
    return false;
  else
    return (Types >> Type & 1 && Unit<Gguf<Type>>::kCentred) || any_centred<Types, Type + 1>();
}

// Turns a unit into A fragments. Ask for them in order. It loads from shared memory as it goes, `Lead` groups
// ahead, unless it is `Streamed`: then the unit is in global memory, and the caller `fetch`es each group
// ahead of its use.
template <class G, int Groups = kGroups, bool Streamed = false, int Lead = 0>
struct Decoder {
  using U = Unit<G>;
  using Codes = typename U::Codes;
  using Scales = typename U::Scales;
  static constexpr f16x2 k1024 = in_both_halves(0x6400), kMinus1024 = in_both_halves(0xe400);
  static constexpr f16x2 kZeros = U::kZero * Codes::step(0) | U::kZero * Codes::step(1) << 16;
  static constexpr bool centred = U::kCentred;
  const u8* unit;
  u32 codes[U::codes(Groups).words], scales[2 * Groups], own_minima = 0;
  Codes layout;
  f16x2 supers[2] = {}, bias = !U::kSupers ? 0 : Streamed ? k1024 : in_register(k1024);
  f16x2 scale, offset = 0;  // of the current group: the low row's, then the high row's

  INLINE explicit Decoder(const u8* unit = nullptr) : unit(unit) {
    if constexpr (Streamed) {  // If a fetch may be skipped, ptxas keeps undefined words live from the
                               // kernel's start.
      static_for<sizeof(codes) / 4>([&](auto i) { codes[i] = 0; });
      static_for<sizeof(scales) / 4>([&](auto i) { scales[i] = 0; });
    } else {
      load<U::supers, 0, 2>(supers);
      static_for<min_of(Lead, Groups)>([&](auto group) { fetch(group); });
    }
  }

  template <int Group>
  INLINE void fetch(Index<Group>) {
    constexpr int r = U::kPerGroup * Group;
    if constexpr (Streamed && Group == 0) load<U::supers, 0, 2>(supers);
    load<U::codes, Codes::words(8 * Group), Codes::words(8 * Group + 8)>(codes);
    load<U::scales, Scales::words(r), Scales::words(r + U::kPerGroup)>(scales);
    if constexpr (Streamed && Group == Groups - 1) load<U::minima, 0, 1>(&own_minima);
  }

  // The A fragment of mma J. Each group has two.
  template <int J>
  INLINE uint4 weights(Index<J>) {
    if constexpr (J % 2 == 0) enter<J / 2>();
    return {weight<4 * J>(), weight<4 * J + 1>(), weight<4 * J + 2>(), weight<4 * J + 3>()};
  }

  // An A fragment with a column for each group: 32 times its centre.
  INLINE uint2 centres() const {
    if constexpr (!U::kCentred) return {};
    const auto own = [&](Section section) {
      return reinterpret_cast<const u32*>(unit + section.start)[lane_id()];
    };
    const auto own_scales = [&] {
      const bool odd = lane_id() & 1;
      return lane_id() & 2 ? odd ? scales[3] : scales[2] : odd ? scales[1] : scales[0];
    };
    const u32 sub_scales = Streamed ? own_scales() : own(U::scales(Groups));
    const u32 sub_minima = Streamed ? own_minima : own(U::minima(Groups));
    const f16x2 middle = f16x2_mul(
        supers[0], power_of_two(U::kZero * Codes::step(0)) | power_of_two(U::kZero * Codes::step(1)) << 16);
    const auto of_row = [&](u32 bytes, f16x2 super_middle, f16x2 super_minimum) {
      const f16x2 sub_scale = permute(sub_scales, 0, bytes), rounded = f16x2_mul(sub_scale, super_middle);
      const f16x2 excess = f16x2_fma(f16x2_neg(sub_scale), super_middle, rounded);
      const f16x2 centre = f16x2_fma(permute(sub_minima, 0, bytes), super_minimum, rounded);
      return f16x2_mul(f16x2_sub(centre, excess), in_both_halves(power_of_two(32)));
    };
    return {of_row(0x4240, both_first(middle), both_first(supers[1])),
            of_row(0x4341, both_second(middle), both_second(supers[1]))};
  }

 private:
  // The bits of an f16.
  static constexpr u32 power_of_two(u32 x) { return x > 1 ? power_of_two(x / 2) + 0x400 : 0x3c00; }

  template <int Group>
  INLINE void enter() {
    constexpr int r = U::kPerGroup * Group;
    if constexpr (!Streamed && Group + Lead < Groups) fetch(Index<Group + Lead>{});
    if constexpr (U::kSupers) {
      const f16x2 raised = Scales::template get<r>(scales, bias);  // the f16 1024 + x
      if constexpr (G::kMinima) {
        scale = f16x2_fma(raised, supers[0], f16x2_mul(supers[0], kMinus1024));
        if constexpr (U::kOffsets) offset = f16x2_mul(Scales::template get<r + 1>(scales), supers[1]);
      } else {
        scale = f16x2_mul(f16x2_sub(raised, k1024 + in_both_halves(128)), supers[0]);
      }
    } else if constexpr (!U::kFloat) {
      scale = Scales::template get<r>(scales);
      if constexpr (G::kMinima) offset = scales[r + 1];
    }
    if constexpr (U::kZero) offset = f16x2_mul(scale, 0x80008000 | kZeros);
  }

  template <int R>
  INLINE f16x2 weight() const {
    const f16x2 code = layout.template get<R>(codes);
    if constexpr (U::kFloat)
      return code;
    else if constexpr (R % 2)
      return f16x2_fma(code, both_second(scale), both_second(offset));
    else
      return f16x2_fma(code, both_first(scale), both_first(offset));
  }

  // The loads that a section's first `Needed` words take, beyond those that its first `Had` took.
  template <Section (*Of)(int), int Had, int Needed>
  INLINE void load(u32* words) const {
    constexpr int kWord = ceil_div(Had, 4) * 4;
    constexpr Section kSection = Of(Groups);
    if constexpr (kWord < min_of(Needed, kSection.words)) {
      constexpr int kWidth = kSection.width(kWord), kStart = kSection.at(0, kWord);
      struct alignas(4 * (kWidth & -kWidth)) Vector {
        u32 words[kWidth];
      };
      const Vector* own = reinterpret_cast<const Vector*>(unit + kStart) + kSection.own_reader();
      if constexpr (Streamed) {
        load_streaming<kWidth>(words + kWord, own->words);
      } else {
        const Vector v = *own;
        static_for<kWidth>([&](auto i) { words[kWord + i] = v.words[i]; });
      }
      load<Of, kWord + 4, Needed>(words);
    }
  }
};

// A unit of any type, decoded into 64 registers ahead of its use. It stands in for its decoder.
struct DecodedUnit {
  uint4 fragments[2 * kGroups];
  uint2 own_centres;
  bool centred;

  template <class G, int Groups>
  INLINE void decode(Decoder<G, Groups> decoder) {
    static_for<2 * Groups>([&](auto j) {
      const uint4 a = decoder.weights(j);
      fragments[j] = {materialize(a.x), materialize(a.y), materialize(a.z), materialize(a.w)};
    });
    centred = decoder.centred;
    if constexpr (Unit<G>::kCentred) {
      const uint2 a = decoder.centres();
      own_centres = {materialize(a.x), materialize(a.y)};
    }
  }
  INLINE uint4 weights(int j) const { return fragments[j]; }
  INLINE uint2 centres() const { return own_centres; }
};

}  // namespace mk::gemm
