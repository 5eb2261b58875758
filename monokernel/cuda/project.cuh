// The one product loop. A block owns output tiles; its warps take the units of each tile in turn, and add up
// their sums through shared memory in warp order. kernel/tape.py lays the weights out in the order of these
// loops.
#pragma once
#include "feed.cuh"
#include "handover.cuh"
#include "trace.cuh"

// One output of one row, as a projection's `finish` sees it. A warp finishes one tile of two rows at a time.
struct Output {
  int tile, row;
  bool live;
  INLINE int place() const { return lane_id() % kTile; }
  INLINE int index() const { return tile * kTile + place(); }
};

// Where the mma lane (g, t) leaves its four sums. Neither those stores nor the reads by row meet a bank
// conflict.
INLINE int sum_slot(int g, int t) { return t * 8 + (g ^ 2 * t); }

// Multiplies one unit by the operands `x`, into this warp's sums for `tile`.
template <class G>
INLINE void multiply(const u8* unit, u32 entry, const uint4 (&x)[kColumnGroups][kGroups],
                     const u32 (&wide)[kColumnGroups], int tile, bool accumulate) {
  using U = Unit<G>;
  float even[kColumnGroups][4] = {}, odd[kColumnGroups][4] = {};  // two chains, to hide the mma's latency
  Decoder<G> decoder(unit);
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    decoder.enter(group);
    const uint4 first = decoder.weights(2 * group), second = decoder.weights(2 * group + 1);
#pragma unroll
    for (int c = 0; c < kColumnGroups; ++c) {
      mma(even[c], first, x[c][group].x, x[c][group].y);
      mma(odd[c], second, x[c][group].z, x[c][group].w);
    }
  }

  const int t = lane_id() % 4;
  const float low = undo_gain(entry) * (U::kUndo / kPrescale / U::kLowStep),
              high = low * (1.0f * U::kLowStep / U::kHighStep);
#pragma unroll
  for (int c = 0; c < kColumnGroups; ++c) {
    float4 sum = {(even[c][0] + odd[c][0]) * low, (even[c][1] + odd[c][1]) * low,
                  (even[c][2] + odd[c][2]) * high, (even[c][3] + odd[c][3]) * high};
    if (wide[c]) {
      if (Operands<1>::is_wide(wide[c], 2 * t)) sum.x *= kWideFactor, sum.z *= kWideFactor;
      if (Operands<1>::is_wide(wide[c], 2 * t + 1)) sum.y *= kWideFactor, sum.w *= kWideFactor;
    }
    float4& total = shared().warp[warp_id()].sums[tile][c][sum_slot(lane_id() / 4, t)];
    if (accumulate) sum = {total.x + sum.x, total.y + sum.y, total.z + sum.z, total.w + sum.w};
    total = sum;
  }
}

template <int Count, class Read>
INLINE float tree_sum(Read read, int first = 0) {
  if constexpr (Count == 1)
    return read(first);
  else
    return tree_sum<Count / 2>(read, first) + tree_sum<Count - Count / 2>(read, first + Count / 2);
}

// The first `Warps` warps' sums for this lane's output of `row`.
template <int Warps>
INLINE float gather_sum(int tile, int row) {
  const int slot = sum_slot(lane_id() % 8, row / 2 % 4), part = lane_id() / 8 % 2 * 2 + row % 2;
  return tree_sum<Warps>([&](int w) {
    return reinterpret_cast<const float*>(&shared().warp[w].sums[tile][row / 8][slot])[part];
  });
}

// Runs the projection `p`, which provides:
//
//   kStage, kTypes      its name for tracing, and the set of weight types among its matrices
//   kTiles, kMatrices   its output tiles, and how many matrices meet in each (two for gate and up)
//   inbox()             its input; RMSNorm's 1/rms commutes with the product, and is applied to the sums
//   matrix(tile, m)     the table index of a tile's m-th matrix
//   fetch(output)       what `finish` needs from global memory, asked for before the product to hide its
//   latency finish(output, sums, fetched)
template <class Projection>
INLINE void project(const Launch& launch, Tape& tape, const Projection& p) {
  using In = decltype(p.inbox());
  constexpr int kMatrices = Projection::kMatrices;
  constexpr int kRounds = ceil_div(In::kUnits, kWarps), kBusyWarps = smaller(In::kUnits, kWarps);
  constexpr int kHeld = smaller(kRounds, kHeldUnits);
  constexpr int kPass = smaller(kPassTiles / kMatrices, ceil_div(Projection::kTiles, kBlocks));
  const int warp = uniform_warp_id(), rows = shared().step.rows, tiles = own_tile_count(Projection::kTiles);
  const int items = (rows + 1) / 2 * kPass;

  stamp(launch, p.layer, Projection::kStage, kBegin);
  if (tiles == 0) return;
  // An input that fits in registers is received once. A longer one is received again for each pass.
  Operands<kHeld> operands;
  float squares[kColumnGroups] = {};
  const auto output = [&](int first, u32 item) {
    const int row = item / kPass * 2 + lane_id() / kTile;
    return Output{own_tile(first + item % kPass), row, row < rows && first + item % kPass < tiles};
  };
  auto fetched = p.fetch(output(0, warp));
  if constexpr (kRounds == kHeld) operands.receive(launch, p.inbox(), warp, squares);
#pragma unroll 1
  for (int first = 0; first < (Projection::kTiles <= kPass * kBlocks ? 1 : tiles); first += kPass) {
    const int count = min(kPass, tiles - first);
#pragma unroll 1
    for (int base = 0; base < kRounds; base += kHeld) {
      if constexpr (kRounds > kHeld) operands.receive(launch, p.inbox(), base * kWarps + warp, squares);
      if (first == 0 && base == 0) stamp(launch, p.layer, Projection::kStage, kReceived);
#pragma unroll
      for (int held = 0; held < kHeld; ++held) {
        const int width = min(kWarps, In::kUnits - (base + held) * kWarps);
        if (width <= 0) break;
#pragma unroll 1
        for (u32 tile = 0; tile < (kPass == 1 ? 1 : count) * kMatrices; ++tile) {
          const u32 entry = shared().matrices[p.matrix(own_tile(first + tile / kMatrices), tile % kMatrices)];
          with_type<Projection::kTypes>(type_of(entry), [&](auto g) {
            constexpr u32 kBytes = Unit<decltype(g)>::kBytes;
            if (In::kUnits % kWarps == 0 || warp < width)
              multiply<decltype(g)>(tape.wait(launch, warp * kBytes, kBytes), entry, operands.x[held],
                                    operands.wide[held], tile, base + held > 0);
            tape.advance(width * kBytes);
          });
        }
      }
    }
    if (In::kNormed && first == 0) {
#pragma unroll
      for (int c = 0; c < kColumnGroups; ++c) {
        const float sum = lanes_sum<1, 4>(squares[c]);
        if (lane_id() % 4 == 0) shared().squares[8 * c + lane_id() / 4][warp] = sum;
      }
    }
    stamp(launch, p.layer, Projection::kStage, kComputed);
    tape.release();
    sync_block();  // every warp's sums are written

#pragma unroll 1
    for (int item = warp; item < items; item += kWarps) {
      const Output out = output(first, item);
      if (first || item != warp) fetched = p.fetch(out);
      if (item % kPass >= count) continue;
      float factor = 1.0f, sums[kMatrices];
      if constexpr (In::kNormed) {
        const float total = tree_sum<kWarps>([&](int w) { return shared().squares[out.row][w]; });
        factor = fast_rsqrt(fmaf(total, 1.0f / kHidden, kRmsEps));
      }
#pragma unroll
      for (int m = 0; m < kMatrices; ++m)
        sums[m] = gather_sum<kBusyWarps>(item % kPass * kMatrices + m, out.row) * factor;
      p.finish(out, sums, fetched);
    }
    sync_block();  // and read, before the next are written
  }
  stamp(launch, p.layer, Projection::kStage, kEnd);
}
