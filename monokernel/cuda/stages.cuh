// The embedding and a layer's four projections: what each reads, and what it does with its sums.
#pragma once
#include "project.cuh"

constexpr float kLog2E = 1.4426950408889634f;

struct Nothing {};

// Sends the tile that a half warp holds to a row of `words`.
template <int Cols>
INLINE void send_tile(uint4* words, const Output& out, float value, u32 phase) {
  float v[8] = {value};
#pragma unroll
  for (int i = 1; i < 8; ++i) v[i] = __shfl_down_sync(kAllLanes, value, i);
  if (out.live && lane_id() % 8 == 0)
    send_word(words + out.row * ceil_div(Cols, kUnitCols) * 32 + out.index() / 8, v, phase);
}

// The residual stream on its way into norm number `norm`: two for each layer, then the head's.
struct NormedInput {
  const Launch& launch;
  int norm;

  INLINE Stream& stream() const { return launch.workspace->streams[norm % 2]; }
  INLINE Inbox<kHidden, true> inbox() const { return {stream().words, stream().squares, phase_of(norm / 2)}; }
  INLINE float weight(const Output& out) const {
    return load_now(launch.norms + norm * kHidden + out.index());
  }

  // Only the thread that owns an element of the residual ever reads or writes it.
  INLINE float* residual(const Output& out) const {
    return &launch.workspace->residual[out.row][out.index()];
  }

  INLINE void send(const Output& out, float x, float weight) const {
    const u32 phase = phase_of(norm / 2);
    const float square = lanes_sum<1, kTile>(x * x);
    send_tile<kHidden>(stream().words, out, x * weight, phase);
    if (!out.live) return;
    if (out.place() == 0)
      send_square(stream().squares + out.row * ceil_div(kHidden, kUnitCols) * 16 + out.tile, square, phase);
    *residual(out) = x;
  }
};

// x = the token's row of the embedding.
INLINE void embed(const Launch& launch) {
  using G = Gguf<kEmbeddingType>;
  const Step& step = shared().step;
  const NormedInput next{launch, 0};
  const int tiles = own_tile_count(kHidden / kTile);
  for (int item = uniform_warp_id(); item < (step.rows + 1) / 2 * tiles; item += kWarps) {
    const int row = item / tiles * 2 + lane_id() / kTile;
    const Output out{own_tile(item % tiles), row, row < step.rows};
    const u8* weights =
        launch.embedding + u64(out.live ? step.token[row] : 0) * (kHidden / G::kWeights * G::kBytes);
    const float weight = next.weight(out);
    next.send(out, dequantize<G>(weights, out.index()), weight);
  }
  sync_block();  // the residual passes to the threads that finish the output projection
}

// q, k, v = W rmsnorm(x) + bias. Each is sent as an f32 beside a tag, with RoPE's pairs side by side.
struct Qkv {
  static constexpr Stage kStage = kStageQkv;
  static constexpr u32 kTypes = kQkvTypes;
  static constexpr int kWidth = kQueryWidth + 2 * kKvWidth, kTiles = kWidth / kTile, kMatrices = 1;
  const Launch& launch;
  int layer;

  INLINE auto inbox() const { return NormedInput{launch, 2 * layer}.inbox(); }
  INLINE int matrix(int tile, int) const {
    return layer * kRoles + (tile >= kQueryWidth / kTile) + (tile >= (kQueryWidth + kKvWidth) / kTile);
  }
  INLINE float fetch(const Output& out) const {
    return kQkvBias && out.live ? load_now(launch.biases + layer * kWidth + out.index()) : 0.0f;
  }
  INLINE void finish(const Output& out, const float (&sums)[1], float bias) const {
    u32 at = out.index();
    if (kRopeHalves && at < kQueryWidth + kKvWidth)
      at += at % kHeadPairs * 2 + at % kHeadDim / kHeadPairs - at % kHeadDim;
    if (out.live)
      store_relaxed(&launch.workspace->qkv[out.row][at],
                    u64(layer_tag(layer)) << 32 | __float_as_uint(sums[0] + bias));
  }
};

// x += W input, for the output projection and the down projection.
template <Stage Name, MatrixRole Role, u32 Types, int Cols>
struct Residual {
  static constexpr Stage kStage = Name;
  static constexpr u32 kTypes = Types;
  static constexpr int kTiles = kHidden / kTile, kMatrices = 1;
  const Launch& launch;
  int layer;

  INLINE NormedInput next() const { return {launch, 2 * layer + (Role == kOutput ? 1 : 2)}; }
  INLINE Inbox<Cols, false> inbox() const {
    return {Role == kOutput ? launch.workspace->attended : launch.workspace->gated, nullptr, phase_of(layer)};
  }
  INLINE int matrix(int, int) const { return layer * kRoles + Role; }
  INLINE float2 fetch(const Output& out) const {
    return out.live ? float2{load_now(next().residual(out)), next().weight(out)} : float2{};
  }
  INLINE void finish(const Output& out, const float (&sums)[1], float2 fetched) const {
    next().send(out, fetched.x + sums[0], fetched.y);
  }
};
using AttentionOutput = Residual<kStageOutput, kOutput, kOutputTypes, kQueryWidth>;
using Down = Residual<kStageDown, kDown, kDownTypes, kFfn>;

// silu(W_gate rmsnorm(x)) * W_up rmsnorm(x).
struct GateUp {
  static constexpr Stage kStage = kStageGateUp;
  static constexpr u32 kTypes = kGateUpTypes;
  static constexpr int kTiles = kFfn / kTile, kMatrices = 2;
  const Launch& launch;
  int layer;

  INLINE auto inbox() const { return NormedInput{launch, 2 * layer + 1}.inbox(); }
  INLINE int matrix(int, int m) const { return layer * kRoles + kGate + m; }
  INLINE Nothing fetch(const Output&) const { return {}; }
  INLINE void finish(const Output& out, const float (&sums)[2], Nothing) const {
    const float gated = sums[0] * sums[1] * fast_reciprocal(1.0f + fast_exp2(sums[0] * -kLog2E));
    send_tile<kFfn>(launch.workspace->gated, out, gated, phase_of(layer));
  }
};
