// The one product loop. A block owns output tiles; its warps take the units of each tile in turn, and add up
// their sums through shared memory in warp order. kernel/tape.py lays the weights out in the order of these
// loops.
#pragma once
#include "feed.cuh"
#include "handover.cuh"
#include "trace.cuh"

// One output of one row. A warp finishes one tile of two rows at a time, an *item*.
struct Output {
  u32 tile, row;
  bool live;
  INLINE u32 place() const { return lane_id() % kTile; }
  INLINE u32 index() const { return tile * kTile + place(); }
};

// Where the mma lane (g, t) leaves its four sums. Neither those stores nor the reads by row meet a bank
// conflict.
INLINE u32 sum_slot(u32 g, u32 t) { return t * 8 + (g ^ 2 * t); }

// Multiplies one unit by the operands `x`, into this lane's `totals`. `wide` is as in Operands.
template <class G, class Weights>
INLINE void multiply(Weights&& decoder, u32 entry, const uint4 (&x)[kColumnGroups][kGroups], u32 wide,
                     float4* totals, bool accumulate) {
  using U = Unit<G>;
  constexpr bool kMinima = U::kScales == Scales::Sub32Min;
  float even[kColumnGroups][4] = {}, odd[kColumnGroups][4] = {};  // two chains, to hide the mma's latency
  float minima[kColumnGroups][4] = {};
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    decoder.enter(group);
    const uint4 first = decoder.weights(2 * group), second = decoder.weights(2 * group + 1);
#pragma unroll
    for (int c = 0; c < kColumnGroups; ++c) {
      const uint4& b = x[c][group];
      mma(even[c], first, b.x, b.y);
      if constexpr (kMinima) mma(minima[c], decoder.minima(group), b.x, b.y);
      mma(odd[c], second, b.z, b.w);
      if constexpr (kMinima) mma(minima[c], decoder.minima(group), b.z, b.w);
    }
  }

  // A lane's sums are the low row's two columns, then the high row's.
  const auto of_row = [](half2 both, int i) { return i < 2 ? first_of(both) : second_of(both); };
#pragma unroll
  for (int c = 0; c < kColumnGroups; ++c) {
    const float4 before = accumulate ? totals[c * 32] : float4{};
    float sums[4] = {before.x, before.y, before.z, before.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_wide = wide >> (2 * c + i % 2) & 1;
      const auto undo = [&](float row) {  // which leaves one product for each unit
        return magnitude(entry) * (is_wide ? row * kWideFactor / kPrescale : row / kPrescale);
      };
      const float scale = undo(U::kUndo / (i < 2 ? U::kLowStep : U::kHighStep));
      sums[i] =
          fmaf(even[c][i] + odd[c][i], U::kSupers ? scale * of_row(decoder.supers[0], i) : scale, sums[i]);
      if constexpr (kMinima)
        sums[i] = fmaf(minima[c][i], undo(0x1p-14f) * of_row(decoder.supers[1], i), sums[i]);
    }
    totals[c * 32] = {sums[0], sums[1], sums[2], sums[3]};
  }
}

constexpr int largest_unit(u32 types, int type = 0) {
  return types >> type ? max_of(types >> type & 1 ? kUnitBytes[type] : 0, largest_unit(types, type + 1)) : 0;
}

// Runs the projection `p`, which provides:
//
//   kStage, kTypes       its name for tracing, and the set of weight types among its matrices
//   kTiles, kMatrices    its output tiles, and how many matrices meet in each (two for gate and up)
//   inbox()              its input; RMSNorm's 1/rms commutes with the product, and is applied to the sums
//   matrix(tile, m)      the table index of a tile's m-th matrix
//   prepare(output)      the addresses and loads that `finish` needs, begun while the input is still awaited
//   finish(prepared, sums)
template <class Projection>
INLINE void project(const Launch& launch, Tape& tape, const Projection& p) {
  using In = decltype(p.inbox());
  constexpr u32 kMatrices = Projection::kMatrices;
  constexpr int kRounds = ceil_div(In::kUnits, kWarps), kHeld = min_of(kRounds, kHeldUnits);
  constexpr u32 kPass = min_of(kPassTiles / kMatrices, ceil_div(Projection::kTiles, kBlocks));
  constexpr bool kOnePass = Projection::kTiles <= kPass * kBlocks;
  // A stage that leaves the feeders enough room waits for all its weights at once, before its input arrives.
  constexpr int kMostBytes = kPass * kMatrices * In::kUnits * largest_unit(Projection::kTypes);
  constexpr bool kResident = kOnePass && kMostBytes <= kRingBytes * 3 / 4 - kChunkBytes;

  const u32 warp = uniform_warp_id(), rows = shared().step.rows, tiles = own_tile_count(Projection::kTiles);
  if (tiles == 0) return;
  stamp(launch, p.layer, Projection::kStage, kBegin);
  const auto entry_of = [&](u32 tile, u32 m) { return shared().matrices[p.matrix(own_tile(tile), m)]; };
  if constexpr (kResident) {
    u32 bytes = 0;
#pragma unroll
    for (u32 i = 0; i < kPass * kMatrices; ++i)
      with_type<Projection::kTypes>(type_of(entry_of(i / kMatrices, i % kMatrices)), [&](auto g) {
        bytes += i < tiles * kMatrices ? In::kUnits * Unit<decltype(g)>::kBytes : 0;
      });
    tape.wait(launch, 0, bytes);
  }

  struct Finishing {
    decltype(p.prepare(Output{})) prepared;
    const float *sums, *squares;  // warp 0's
  };
  const auto prepare = [&](u32 first, u32 index) {
    const u32 lane = lane_id(), row = index / kPass * 2 + lane / kTile, tile = index % kPass;
    const float4* slot = &shared().warp[0].sums[tile * kMatrices][row / 8][sum_slot(lane % 8, row / 2 % 4)];
    return Finishing{p.prepare({own_tile(first + tile), row, row < rows && first + tile < tiles}),
                     pinned(&slot->x + lane / 8 % 2 * 2 + row % 2),
                     In::kNormed ? pinned(shared().squares[row]) : nullptr};
  };
  Finishing item = prepare(0, warp);
  float4* const totals = pinned(&shared().warp[warp].sums[0][0][sum_slot(lane_id() / 4, lane_id() % 4)]);

  // Where registers allow, the first unit is decoded while the input is still on its way.
  constexpr bool kEarly =
      kDecodeEarly && kResident && kRounds * kColumnGroups == 1 && !(Projection::kTypes & kMinimaTypes);
  DecodedUnit early = {};
  if (kEarly && (In::kUnits == kWarps || warp < In::kUnits))
    with_type<Projection::kTypes>(type_of(entry_of(0, 0)), [&](auto g) {
      early.decode(Decoder<decltype(g)>(tape.at(warp * Unit<decltype(g)>::kBytes)));
    });

  // An input that fits in registers is received once. A longer one is received again for each pass.
  Operands<kHeld> operands;
  Squares<kRounds> squares;
  if constexpr (kRounds == kHeld) receive(operands, launch, p.inbox(), warp);
  if constexpr (kRounds == 1)
    squares.request(p.inbox(), warp);  // a longer input leaves no registers for them yet
#pragma unroll 1
  for (u32 first = 0; first < (kOnePass ? 1 : tiles); first += kPass) {
    const u32 count = kPass == 1 ? 1 : min(kPass, tiles - first);
#pragma unroll 1
    for (int base = 0; base < kRounds; base += kHeld) {
      if constexpr (kRounds > kHeld) receive(operands, launch, p.inbox(), base * kWarps + warp);
      if (first == 0 && base == 0) stamp(launch, p.layer, Projection::kStage, kReceived);
#pragma unroll
      for (int held = 0; held < kHeld; ++held) {
        const int width =
            In::kUnits % (kHeld * kWarps) ? min(kWarps, In::kUnits - (base + held) * kWarps) : kWarps;
        if (width <= 0) break;
        const auto multiply_tile = [&](u32 tile, bool decoded) {
#pragma unroll
          for (u32 m = 0; m < kMatrices; ++m) {
            const u32 entry = entry_of(first + tile, m), wide = operands.wide >> 2 * kColumnGroups * held;
            float4* const sums = totals + (tile * kMatrices + m) * kColumnGroups * 32;
            with_type<Projection::kTypes>(type_of(entry), [&](auto g) {
              using G = decltype(g);
              constexpr u32 kBytes = Unit<G>::kBytes;
              if (width == kWarps || warp < width) {
                if constexpr (!kResident) tape.wait(launch, warp * kBytes, (warp + 1) * kBytes);
                if constexpr (kEarly && Unit<G>::kScales != Scales::Sub32Min)
                  if (decoded && m == 0) multiply<G>(early, entry, operands.x[held], wide, sums, false);
                if (!decoded || m > 0)
                  multiply<G>(Decoder<G>(tape.at(warp * kBytes)), entry, operands.x[held], wide, sums,
                              base + held > 0);
              }
              tape.advance(width * kBytes);
            });
          }
        };
        if constexpr (kEarly) multiply_tile(0, true);
#pragma unroll 1
        for (u32 tile = kEarly; tile < count; ++tile) multiply_tile(tile, false);
      }
    }
    if (In::kNormed && first == 0) {
      if constexpr (kRounds > 1) squares = {}, squares.request(p.inbox(), warp);
      squares.share(launch, p.inbox(), warp);
    }
    stamp(launch, p.layer, Projection::kStage, kComputed);
    if constexpr (!kResident) tape.release();  // the other warps may need the room to reach the barrier
    sync_block();                              // every warp's sums are written

    const u32 items = (rows + 1) / 2 * kPass;
#pragma unroll 1
    for (u32 index = warp; index < items;) {
      float factor = 1.0f, sums[kMatrices];
      if constexpr (In::kNormed) {
        const float total = tree_sum<kWarps>([&](int w) { return item.squares[w]; });
        factor = fast_rsqrt(fmaf(total, 1.0f / kHidden, kRmsEps));
      }
#pragma unroll
      for (u32 m = 0; m < kMatrices; ++m)
        sums[m] = factor * tree_sum<min_of(In::kUnits, kWarps)>([&](int w) {
                    return item.sums[w * sizeof(WarpScratch) / 4 + m * kColumnGroups * 128];
                  });
      p.finish(item.prepared, sums);
      if ((index += kWarps) < items) item = prepare(first, index);
    }
    if constexpr (kResident) tape.release();
    if constexpr (!kOnePass) item = prepare(first + kPass, warp);
    sync_block();  // and read, before the next are written
  }
  stamp(launch, p.layer, Projection::kStage, kEnd);
}
