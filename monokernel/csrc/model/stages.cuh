// The embedding, a layer's four projections and the head: the input of each, and its epilogue.
#pragma once
#include "attention/merge.cuh"
#include "common/block.cuh"
#include "common/formulas.cuh"
#include "common/handover.cuh"
#include "common/ptx.cuh"
#include "common/shapes.cuh"
#include "common/shared.cuh"
#include "common/tile.cuh"
#include "common/types.cuh"
#include "common/warp.cuh"
#include "config.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/gguf.cuh"
#include "gemm/input.cuh"
#include "sampling/scores.cuh"

namespace mk {

// The packet of an input that this lane sends, if it holds the first of eight outputs.
INLINE StoreIndex packet_store_index(const gemm::Output& out) {
  return {out.live && out.place() % 8 == 0, packet_index(out.row, out.index() / 8)};
}

// The residual stream on its way into norm number `norm`: two for each layer, then the head's. Only the
// thread that owns an element of the residual reads or writes it.
struct NormedInput {
  const Launch& launch;
  u32 norm;

  struct Prepared {
    StoreIndex packet, residual;
    float weight, x;
  };

  INLINE Stream& stream() const { return launch.workspace->streams[norm % 2]; }
  INLINE gemm::Activations<kHidden, true> input() const {
    return {own_copy(stream().packets), stream().squares, phase_of(norm / 2)};
  }

  INLINE Prepared prepare(const gemm::Output& out, bool adds) const {
    const StoreIndex residual{out.live, out.row * kHidden + out.index()};
    return {packet_store_index(out), residual,
            out.live ? load_now(launch.norms + (norm * kHidden + out.index())) : 0.0f,
            out.live && adds ? load_now(launch.workspace->residual + residual.index) : 0.0f};
  }

  INLINE void send(const Prepared& to, float added) const {
    const u32 phase = phase_of(norm / 2);
    const float x = to.x + added, square = warp_sum<1, kTile>(x * x);
    send_packets(stream().packets, to.packet, x * to.weight, phase);
    if (to.packet && to.packet.index % 2 == 0)
      send_square(
          stream().squares + square_index(to.residual.index / kHidden, to.residual.index % kHidden / kTile),
          square, phase);
    if (to.residual) launch.workspace->residual[to.residual.index] = x;
  }
};

// x = the token's row of the embedding.
INLINE void embed(const Launch& launch) {
  using G = gemm::Gguf<kEmbeddingType>;
  const Step& step = shared().step;
  const NormedInput next{launch, 0};
  const u32 tiles = own_tile_count(kHidden / kTile);
  for (u32 index = uniform_warp_id(); index < (step.rows + 1) / 2 * tiles; index += kWarps) {
    const u32 row = index / tiles * 2 + lane_id() / kTile;
    const gemm::Output out{own_tile(index % tiles), row, row < step.rows};
    const u8* weights =
        launch.embedding + u64(out.live ? step.token[row] : 0) * (kHidden / G::kWeights * G::kBytes);
    const auto prepared = next.prepare(out, false);
    next.send(prepared, gemm::dequantize<G>(weights, out.index()) * kEmbeddingScale);
  }
  sync_block();  // the residual passes to the threads that finish the output projection
}

// q, k, v = W rmsnorm(x) + bias. Each is sent as an f32 beside a tag, with RoPE's pairs side by side.
struct Qkv {
  static constexpr Stage kStage = kStageQkv;
  static constexpr u32 kTypes = kQkvTypes;
  static constexpr int kTiles = kQkvWidth / kTile, kMatrices = 1;
  const Launch& launch;
  int layer;

  struct Prepared {
    StoreIndex packet;
    float bias;
  };

  INLINE auto input() const { return NormedInput{launch, 2u * layer}.input(); }
  INLINE u32 matrix(u32 tile, u32) const {
    return layer * kRoles + (tile >= kQueryWidth / kTile) + (tile >= (kQueryWidth + kKvWidth) / kTile);
  }
  INLINE Prepared prepare(const gemm::Output& out) const {
    u32 at = out.index();
    if (kRopeHalves && at < kQueryWidth + kKvWidth &&
        (kRopePairs == kHeadPairs || at % kHeadDim < 2 * kRopePairs))
      at += at % kHeadDim % kRopePairs * 2 + at % kHeadDim / kRopePairs - at % kHeadDim;
    return {{out.live, out.row * kQkvWidth + at},
            kQkvBias && out.live ? load_now(launch.biases + (layer * kQkvWidth + out.index())) : 0.0f};
  }
  INLINE void finish(const Prepared& to, const float (&sums)[1]) const {
    const u64 packet = tagged(sums[0] + to.bias, layer);
    if (to.packet) store_relaxed(launch.workspace->qkv + to.packet.index, packet);
  }
};

// The output projection's input.
struct Attended : gemm::Activations<kQueryWidth, false> {
  int layer;
};

template <int Units>
INLINE void receive(gemm::InputFragments<Units>& fragments, const Launch& launch, const Attended& input,
                    int first) {
  if (!attention::merges_late()) return fragments.clear(), fragments.receive(launch, input, first);
  fragments.spread([&](int u) {
    const u32 dim = (first + u * kWarps) * kUnitCols + 8 * lane_id();
    const uint4 packet = attention::merged_packet(launch, input.layer, min(dim, kQueryWidth - 8));
    return dim < kQueryWidth ? packet : uint4{};
  });
}

// x += W input + bias, for the output projection and the down projection.
template <Stage Name, MatrixRole Role, u32 Types>
struct Residual {
  static constexpr Stage kStage = Name;
  static constexpr u32 kTypes = Types;
  static constexpr int kTiles = kHidden / kTile, kMatrices = 1;
  const Launch& launch;
  int layer;

  using Prepared = NormedInput::Prepared;

  INLINE NormedInput next() const { return {launch, 2u * layer + (Role == kAttnOutput ? 1 : 2)}; }
  INLINE auto input() const {
    if constexpr (Role == kAttnOutput)
      return Attended{{own_copy(launch.workspace->attended), nullptr, phase_of(layer)}, layer};
    else
      return gemm::Activations<kFfn, false>{own_copy(launch.workspace->gated), nullptr, phase_of(layer)};
  }
  INLINE u32 matrix(u32, u32) const { return layer * kRoles + Role; }
  INLINE Prepared prepare(const gemm::Output& out) const {
    Prepared prepared = next().prepare(out, true);
    if (kOutputBias && Role == kAttnOutput && out.live)
      prepared.x += __ldg(launch.offsets[layer].output + out.index());
    return prepared;
  }
  INLINE void finish(const Prepared& to, const float (&sums)[1]) const {
    next().send(to, sums[0] * kResidualScale);
  }
};
using AttentionOutput = Residual<kStageOutput, kAttnOutput, kOutputTypes>;
using Down = Residual<kStageDown, kFfnDown, kDownTypes>;

// silu(W_gate rmsnorm(x)) * W_up rmsnorm(x).
struct GateUp {
  static constexpr Stage kStage = kStageGateUp;
  static constexpr u32 kTypes = kGateUpTypes;
  static constexpr int kTiles = kFfn / kTile, kMatrices = 2;
  const Launch& launch;
  int layer;

  using Prepared = StoreIndex;

  INLINE auto input() const { return NormedInput{launch, 2u * layer + 1}.input(); }
  INLINE u32 matrix(u32, u32 m) const { return layer * kRoles + kFfnGate + m; }
  INLINE StoreIndex prepare(const gemm::Output& out) const { return packet_store_index(out); }
  INLINE void finish(StoreIndex packet, const float (&sums)[2]) const {
    send_packets(launch.workspace->gated, packet, swiglu(sums[0], sums[1]), phase_of(layer));
  }
};

// logits = W rmsnorm(x), and the best scored token at each of the 16 places of this block's tiles.
struct Head {
  static constexpr Stage kStage = kStageHead;
  static constexpr u32 kTypes = kHeadTypes;
  static constexpr int kTiles = kVocabTiles, kMatrices = 1, layer = 0;
  const Launch& launch;

  using Prepared = gemm::Output;

  INLINE auto input() const { return NormedInput{launch, 2 * kLayers}.input(); }
  INLINE u32 matrix(u32, u32) const { return kLayers * kRoles; }
  INLINE gemm::Output prepare(const gemm::Output& out) const { return out; }
  INLINE void finish(const gemm::Output& out, const float (&sums)[1]) const {
    if (!out.live) return;
    const float logit = out.index() < kVocab ? sums[0] * kLogitScale : minus_infinity();
    launch.workspace->logits[out.row][out.index()] = logit;
    const RowArgs& row = args_of(launch, out.row);
    if (row.mode == kSilent || row.uses & kUsesPenalties || out.index() >= kVocab) return;
    const u64 scored = sampling::scored_token(launch, out.row, out.index(), logit);
    atomicMax(&shared().sampler.best[out.row][out.place()],
              sampling::is_finite(logit) ? scored : sampling::kNonFinite);
  }
};

}  // namespace mk
