// The one product loop: a warp's units times its share of the input.
//
// Each output's sum is one chain of mmas, through all the units that the warp has of its tile. Nothing else
// touches it on the way but powers of two, so any kernel that keeps that order gets the same bits.
#pragma once
#include "common/packet.cuh"
#include "common/ptx.cuh"
#include "common/shapes.cuh"
#include "common/tile.cuh"
#include "common/types.cuh"

namespace mk::gemm {

// Where the mma lane (g, t) leaves its four sums. Neither those stores nor the reads by row meet a bank
// conflict.
INLINE u32 sum_slot(u32 g, u32 t) { return t * 8 + (g ^ 2 * t); }

// One unit's input, as in InputFragments.
struct UnitInput {
  const uint4 (&x)[kColumnTiles][kGroups];
  u32 huge;
  const f16x2 (&means)[kColumnTiles];  // for centred types
};

// A B fragment with a row for each group: the mean of its inputs. A B fragment also serves as an A fragment,
// whose rows g and g + 8 are both its column g. So mmas can add up each group, into the lanes that need it.
struct GroupMeans {
  f16x2 selectors[kGroups / 2];  // the q-th has 1 / 32 in the columns 2q and 2q + 1

  INLINE GroupMeans() {
    const u32 own_byte = 0x28 << (lane_id() & 24);
#pragma unroll
    for (int q = 0; q < kGroups / 2; ++q) selectors[q] = permute(own_byte, 0, 0x0404 + 0x1010 * q);
  }

  INLINE f16x2 of(const uint4 (&x)[kGroups]) const {
    float sums[2][4] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      mma(sums[group % 2], x[group], selectors[group / 2], selectors[group / 2]);
    return to_f16x2(sums[0][0] + sums[0][2], sums[1][0] + sums[1][2]);
  }
};

// A lane's sums for one tile: in each column tile, the low row's two columns and then the high row's.
struct Accumulator {
  float sums[kColumnTiles][4] = {};

  INLINE void load(const float4* totals) {
#pragma unroll
    for (int c = 0; c < kColumnTiles; ++c) {
      const float4 v = totals[c * 32];
      sums[c][0] = v.x, sums[c][1] = v.y, sums[c][2] = v.z, sums[c][3] = v.w;
    }
  }

  INLINE void add(uint4 weights, const UnitInput& input, int j) {
#pragma unroll
    for (int c = 0; c < kColumnTiles; ++c) {
      const uint4& b = input.x[c][j / 2];
      mma(sums[c], weights, j % 2 ? b.z : b.x, j % 2 ? b.w : b.y);
    }
  }

  template <class Unit>
  INLINE void add_centres(const Unit& unit, const UnitInput& input) {
    if (!unit.centred) return;
    const uint2 centres = unit.centres();
#pragma unroll
    for (int c = 0; c < kColumnTiles; ++c) mma(sums[c], centres, input.means[c]);
  }

  INLINE void store(float4* totals) const {
#pragma unroll
    for (int c = 0; c < kColumnTiles; ++c) totals[c * 32] = {sums[c][0], sums[c][1], sums[c][2], sums[c][3]};
  }

  INLINE void scale_huge_columns(const UnitInput& input, float factor) {
#pragma unroll
    for (int i = 0; i < 4 * kColumnTiles; ++i)
      if (input.huge >> (i / 4 * 2 + i % 2) & 1) sums[i / 4][i % 4] *= factor;
  }
};

// Multiplies units of consecutive tiles into their `totals`. An mma waits for the one before it in its chain,
// so two units take turns.
template <int Groups, class... Units>
INLINE void multiply(const UnitInput& input, float4* totals, bool resume, Units&&... units) {
  Accumulator accumulators[sizeof...(Units)];
#pragma unroll
  for (int i = 0; i < sizeof...(Units); ++i)
    if (resume)
      accumulators[i].load(totals + i * kColumnTiles * 32),
          accumulators[i].scale_huge_columns(input, 1 / kHugeFactor);
  static_for<2 * Groups>([&](auto j) {
    Accumulator* acc = accumulators;
    (acc++->add(units.weights(j), input, j), ...);
  });
  Accumulator* acc = accumulators;
  (acc++->add_centres(units, input), ...);
#pragma unroll
  for (int i = 0; i < sizeof...(Units); ++i)
    accumulators[i].scale_huge_columns(input, kHugeFactor),
        accumulators[i].store(totals + i * kColumnTiles * 32);
}

// Likewise for one unit, into sums that stay in registers. `spent(group)` follows the last use of a group's
// input.
template <int Groups, class Unit, class Spent>
INLINE void multiply_on(Accumulator& acc, const UnitInput& input, Unit&& unit, Spent spent) {
  acc.scale_huge_columns(input, 1 / kHugeFactor);
  static_for<2 * Groups>([&](auto j) {
    acc.add(unit.weights(j), input, j);
    if constexpr (j % 2) spent(j / 2);
  });
  acc.add_centres(unit, input);
  acc.scale_huge_columns(input, kHugeFactor);
}

}  // namespace mk::gemm
