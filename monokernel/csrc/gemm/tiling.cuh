// How a projection (project.cuh) is cut up among blocks and warps.
#pragma once
#include "common/block.cuh"
#include "common/ptx.cuh"
#include "common/shapes.cuh"
#include "common/shared.cuh"
#include "common/types.cuh"
#include "config.cuh"
#include "gemm/unit.cuh"

namespace mk::gemm {

// What follows from the shapes of a projection and its input.
template <class Projection, class In>
struct Tiling {
  static constexpr bool kNormed = In::kNormed;
  static constexpr u32 kTypes = Projection::kTypes, kMatrices = Projection::kMatrices;
  // In a *round*, each warp has one unit of the input. Registers hold the input of kHeld rounds.
  static constexpr int kUnits = In::kUnits, kRounds = ceil_div(kUnits, kWarps);
  static constexpr int kHeld = min_of(kRounds, kHeldUnits), kLastGroups = In::kLastGroups;
  // A *pass* is the tiles between two block barriers. A warp has an accumulator for each matrix of each.
  static constexpr bool kFixed = Projection::kTiles > 0;
  static constexpr u32 kPass =
      !kFixed ? 1 : min_of(kPassTiles / kMatrices, ceil_div(Projection::kTiles, kBlocks));
  static constexpr u32 kAccumulators = kPass * kMatrices;
  static constexpr bool kOnePass = kFixed && Projection::kTiles <= kPass * kBlocks;
  // A stage that leaves the producers enough room waits for all its weights at once, before its input
  // arrives.
  static constexpr bool kResident =
      kOnePass && kAccumulators * kUnits * largest_unit(kTypes) <= kRingBytes * 3 / 4 - kChunkBytes;
  // It then waits not for memory but for its own mmas. So it runs two accumulators at a time, where registers
  // allow and two column tiles do not make two already.
  static constexpr bool kPaired = kResident && kColumnTiles == 1 && kAccumulators > 1 && kHeld < kHeldUnits;
  // The first units, of 64 registers each, are decoded while the input is still on its way.
  static constexpr int kSpare = kEarlyRegisters - 32 * kRounds * kColumnTiles;
  static constexpr int kEarly = kDecodeEarly && kResident && kRounds == kHeld
                                    ? max_of(min_of(kSpare / 64, min_of(kAccumulators, 2)), 0)
                                    : 0;
  // A lone accumulator stays in registers from round to round. No other needs its input. So where the input
  // is all that the stage waits for, each register of that is requested for a later round as soon as it has
  // been used.
  static constexpr bool kLone = kAccumulators == 1 && kRounds > 1,
                        kRefills = kLone && kResident && kRounds > kHeld && !kLean;

  // The bytes of the last `units` units of a tile.
  template <class G>
  static constexpr u32 last_bytes(G, int units) {
    return (units - 1) * Unit<G>::bytes() + Unit<G>::bytes(kLastGroups);
  }
};

// A projection may overload this. It must if its tiles depend on the routing, which a kTiles of 0 says.
template <class Projection>
INLINE u32 own_tiles(const Projection&) {
  return own_tile_count(Projection::kTiles);
}

// This block's share of a projection in this step, as one of its warps sees it.
template <class Projection, class T>
struct BlockShare {
  const Projection& p;
  const u32 warp = uniform_warp_id(), rows = shared().step.rows, tiles = own_tiles(p);

  // Gives the table entry of each accumulator's matrix, in the pass that begins with its tile `first`.
  INLINE auto entries(u32 first) const {
    return [&p = p, first](u32 acc) {
      return shared().matrices[p.matrix(own_tile(first + acc / T::kMatrices), acc % T::kMatrices)];
    };
  }
};

}  // namespace mk::gemm
