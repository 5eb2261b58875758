// The paged KV cache, and the finishing of q and k: RMSNorm over the head, then RoPE.
//
//   cache[layer][page][kv head][tile of 16 positions][K, V][mma][lane], 16 bytes each
//
// Both halves of a tile are stored as mma A operands. K's rows are positions; V's rows are dimensions.
#pragma once
#include "handover.cuh"

constexpr int kHeadMmas = kHeadDim / 16;
constexpr int kKvTileWords = 2 * kHeadMmas * 32;  // of 16 bytes
constexpr int kLanePairs = kHeadPairs / 32;  // a warp holds a head vector with pair lane + 32 i in each lane

// Within a layer.
INLINE u32 kv_tile_index(const Launch& launch, u32 slot, u32 kv_head, u32 position) {
  const u32 page = __ldg(launch.page_table + (slot * launch.pages_per_slot + position / kPageSize));
  return (page * kKvHeads + kv_head) * (kPageSize / kTile) + position % kPageSize / kTile;
}

INLINE uint4* kv_tile(const Launch& launch, u32 layer, u32 index) {
  return launch.kv + u64(layer * launch.pages * (kKvHeads * kPageSize / kTile) + index) * kKvTileWords;
}

// `Count` head vectors of one row, fresh from the QKV projection.
template <int Count>
struct HeadVectors {
  float2 x[Count][kLanePairs];

  // Waits for the heads `first`, `first + stride` and so on, counting through Q, K and V.
  INLINE void receive(const Launch& launch, int layer, int row, int first, int stride) {
    const u64* words = launch.workspace->qkv + (row * kQkvWidth + first * kHeadDim + 2 * lane_id());
    const u32 tag = layer_tag(layer);
    for (Patience<kWaitQkv> patience{launch};; patience.spend()) {
      u32 stale = 0;
#pragma unroll
      for (int v = 0; v < Count; ++v) {
#pragma unroll
        for (int i = 0; i < kLanePairs; ++i) {
          const ulonglong2 pair = load_relaxed_two(words + v * stride * kHeadDim + 64 * i);
          x[v][i] = {__uint_as_float(u32(pair.x)), __uint_as_float(u32(pair.y))};
          stale |= (u32(pair.x >> 32) ^ tag) | (u32(pair.y >> 32) ^ tag);
        }
      }
      if (!kTagged || !__any_sync(kAllLanes, stale)) return;
    }
  }
};

// What turns a raw query (0) or key (1) at one position into its final form. Build it before waiting for the
// vector.
struct Rotation {
  float2 turn[kLanePairs], weight[kLanePairs];

  INLINE Rotation(const Launch& launch, int layer, int which, int position) {
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const int pair = lane_id() + 32 * i;
      turn[i] = load_now(launch.rope + u64(position) * kHeadPairs + pair);
      weight[i] = kQkNorm ? load_now(launch.head_norms + (2 * layer + which) * kHeadPairs + pair)
                          : float2{1.0f, 1.0f};
    }
  }

  INLINE void apply(const float2 (&x)[kLanePairs], float factor, half2 (&rotated)[kLanePairs]) const {
    if constexpr (kQkNorm) {
      float squares = 0.0f;
#pragma unroll
      for (const float2& p : x) squares += fmaf(p.x, p.x, p.y * p.y);
      factor *= fast_rsqrt(fmaf(lanes_sum(squares), 1.0f / kHeadDim, kRmsEps));
    }
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const float a = x[i].x * weight[i].x, b = x[i].y * weight[i].y;
      rotated[i] =
          to_half2(fmaf(a, turn[i].x, -b * turn[i].y) * factor, fmaf(a, turn[i].y, b * turn[i].x) * factor);
    }
  }
};

// Writes one row's key and value for one head. The lane t of an mma takes pairs 16c + 4t to 16c + 4t + 3 of a
// key, for its mmas 2c and 2c + 1, and the lane g takes dimensions g * kHeadDim / 8 onward of a value, two
// for each mma.
INLINE void append_kv(const Launch& launch, int layer, int row, int kv_head) {
  const Step& step = shared().step;
  const u32 position = step.position[row], p = position % kTile;
  uint4* tile = kv_tile(launch, layer, kv_tile_index(launch, step.slot[row], kv_head, position));
  const Rotation rotation(launch, layer, 1, position);
  HeadVectors<2> kv;
  kv.receive(launch, layer, row, kHeads + kv_head, kKvHeads);
  half2 key[kLanePairs];
  rotation.apply(kv.x[0], 1.0f, key);
#pragma unroll
  for (int i = 0; i < kLanePairs; ++i) {
    const u32 pair = lane_id() + 32 * i;
    uint4* k = tile + (pair / 16 * 2 + pair / 2 % 2) * 32 + p % 8 * 4 + pair / 4 % 4;
    reinterpret_cast<half2*>(k)[pair % 2 * 2 + p / 8] = key[i];

    const half2 value = to_half2(kv.x[1][i].x, kv.x[1][i].y);
    uint4* v = tile + (kHeadMmas + pair % kHeadMmas) * 32 + pair / kHeadMmas * 4 + p % 8 / 2;
    reinterpret_cast<u16*>(v)[p / 8 * 4 + p % 2] = u16(value);
    reinterpret_cast<u16*>(v)[p / 8 * 4 + p % 2 + 2] = u16(value >> 16);
  }
}
