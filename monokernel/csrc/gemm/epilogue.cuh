// The epilogue of a projection. The warps' sums are added through shared memory, from the first warp's to the
// last's, then scaled and given to the projection to finish.
#pragma once
#include "common/block.cuh"
#include "common/packet.cuh"
#include "common/ptx.cuh"
#include "common/shapes.cuh"
#include "common/shared.cuh"
#include "common/tile.cuh"
#include "common/types.cuh"
#include "common/warp.cuh"
#include "config.cuh"
#include "gemm/multiply.cuh"
#include "gemm/tiling.cuh"
#include "gemm/unit.cuh"

namespace mk::gemm {

// One output of one row.
struct Output {
  u32 tile, row;
  bool live;
  INLINE u32 place() const { return lane_id() % kTile; }
  INLINE u32 index() const { return tile * kTile + place(); }
};

// A warp finishes one tile of two rows at a time, with an output for each lane. The warps take those of a
// pass in turn. `first` is the pass's first tile.
template <class Projection, class T>
struct Epilogue {
  using Own = BlockShare<Projection, T>;
  typename Projection::Prepared prepared;
  const float *sums, *squares;  // warp 0's

  // The addresses and loads of the pass's turn `index`. They need no sums, so they can precede the mainloop.
  static INLINE Epilogue prepare(const Own& share, u32 first, u32 index) {
    const u32 lane = lane_id(), row = index / T::kPass * 2 + lane / kTile, tile = index % T::kPass;
    const float4* slot =
        &shared().warp[0].sums[tile * T::kMatrices][row / 8][sum_slot(lane % 8, row / 2 % 4)];
    return {share.p.prepare({own_tile(first + tile), row, row < share.rows && first + tile < share.tiles}),
            materialize(&slot->x + lane / 8 % 2 * 2 + row % 2),
            T::kNormed ? materialize(shared().squares[row]) : nullptr};
  }

  // Finishes the turn that was prepared, and this warp's later ones.
  INLINE void run(const Own& share, u32 first) {
    const u32 turns = (share.rows + 1) / 2 * T::kPass;
#pragma unroll 1
    for (u32 index = share.warp; index < turns;) {
      float factor = input_factor(), outputs[T::kMatrices];
#pragma unroll
      for (u32 m = 0; m < T::kMatrices; ++m)
        outputs[m] = sum_of_warps(m) * (factor * matrix_scale_of(share.entries(first + index % T::kPass)(m)));
      share.p.finish(prepared, outputs);
      if ((index += kWarps) < turns) *this = prepare(share, first, index);
    }
  }

 private:
  INLINE float input_factor() const {
    if constexpr (!T::kNormed) return 1 / kPrescale;
    return normed_factor(tree_sum<kWarps>([&](int w) { return squares[w]; }));
  }

  INLINE float sum_of_warps(u32 matrix) const {
    const float* of_warp_0 = sums + matrix * kColumnTiles * 128;
    float sum = of_warp_0[0];
#pragma unroll
    for (int w = 1; w < min_of(T::kUnits, kWarps); ++w) sum += of_warp_0[w * sizeof(WarpScratch) / 4];
    return sum;
  }
};

}  // namespace mk::gemm
