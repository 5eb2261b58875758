// A projection: a split-K GEMM. A block owns output tiles, and its warps take the units of each tile in turn.
#pragma once
#include "common/block.cuh"
#include "common/trace.cuh"
#include "common/types.cuh"
#include "config.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/pipeline.cuh"
#include "gemm/tiling.cuh"

namespace mk::gemm {

// Runs the projection `p`, which provides:
//
//   kStage, kTypes       its name for tracing, and the set of weight types among its matrices
//   kTiles, kMatrices    its output tiles, and how many matrices meet in each (two for gate and up)
//   input()              where its activations arrive
//   matrix(tile, m)      the table index of a tile's m-th matrix
//   prepare(output)      the addresses and loads that `finish` needs, begun while the input is still awaited
//   finish(prepared, sums)
template <class Projection>
INLINE void project(const Launch& launch, TapeReader& tape, const Projection& p) {
  using T = Tiling<Projection, decltype(p.input())>;
  const BlockShare<Projection, T> share{p};
  if (share.tiles == 0) return;
  stamp(launch, p.layer, Projection::kStage, kBegin);
  if constexpr (T::kResident) wait_for_weights(launch, tape, share);
  auto epilogue = Epilogue<Projection, T>::prepare(share, 0, share.warp);
  const Mainloop<Projection, T> mainloop{launch, tape, share};
  Operands<T> operands;
  mainloop.prologue(operands);
#pragma unroll 1
  for (u32 first = 0; first < (T::kOnePass ? 1 : share.tiles); first += T::kPass) {
    mainloop.run(operands, first);
    stamp(launch, p.layer, Projection::kStage, kComputed);
    if constexpr (!T::kResident) tape.release();  // the other warps may need the room to reach the barrier
    sync_block();                                 // every warp's sums are written
    epilogue.run(share, first);
    if constexpr (T::kResident) tape.release();
    if constexpr (!T::kOnePass) epilogue = epilogue.prepare(share, first + T::kPass, share.warp);
    sync_block();  // and read, before the next are written
  }
  stamp(launch, p.layer, Projection::kStage, kEnd);
}

}  // namespace mk::gemm
