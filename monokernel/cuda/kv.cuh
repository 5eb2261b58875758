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

// One row's key and value for one head. The lane t of an mma takes pairs 16c + 4t to 16c + 4t + 3 of a key,
// for its mmas 2c and 2c + 1, and the lane g takes dimensions g * kHeadDim / 8 onward of a value, two for
// each mma.
struct KeyValue {
  half2 key[kLanePairs], value[kLanePairs];

  INLINE void receive(const Launch& launch, int layer, int row, int kv_head) {
    const Rotation rotation(launch, layer, 1, shared().step.position[row]);
    HeadVectors<2> raw;
    raw.receive(launch, layer, row, kHeads + kv_head, kKvHeads);
    rotation.apply(raw.x[0], 1.0f, key);
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) value[i] = to_half2(raw.x[1][i].x, raw.x[1][i].y);
  }

  INLINE void append(const Launch& launch, int layer, int row, int kv_head) const {
    const Step& step = shared().step;
    const u32 position = step.position[row], p = position % kTile;
    uint4* tile = kv_tile(launch, layer, kv_tile_index(launch, step.slot[row], kv_head, position));
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const u32 pair = lane_id() + 32 * i;
      uint4* k = tile + (pair / 16 * 2 + pair / 2 % 2) * 32 + p % 8 * 4 + pair / 4 % 4;
      reinterpret_cast<half2*>(k)[pair % 2 * 2 + p / 8] = key[i];
      uint4* v = tile + (kHeadMmas + pair % kHeadMmas) * 32 + pair / kHeadMmas * 4 + p % 8 / 2;
      reinterpret_cast<u16*>(v)[p / 8 * 4 + p % 2] = u16(value[i]);
      reinterpret_cast<u16*>(v)[p / 8 * 4 + p % 2 + 2] = u16(value[i] >> 16);
    }
  }

  INLINE void stash(int layer) const {
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) stashed(layer, 0, i) = key[i], stashed(layer, 1, i) = value[i];
  }
  INLINE void unstash(int layer) {
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) key[i] = stashed(layer, 0, i), value[i] = stashed(layer, 1, i);
  }

 private:
  static INLINE half2& stashed(int layer, int which, int i) {
    return shared().stash[layer & 1][which][lane_id() + 32 * i];
  }
};

// Puts the stashed key and value at position p of a tile that is in registers, just as `append` would.
INLINE void patch_tile(int layer, u32 p, uint4 (&keys)[kHeadMmas], uint4 (&values)[kHeadMmas]) {
  const u32 g = lane_id() / 4, t = lane_id() % 4;
  const auto& stash = shared().stash[layer & 1];
#pragma unroll
  for (int c = 0; c < kHeadMmas / 2; ++c) {
    const uint4 k = reinterpret_cast<const uint4*>(stash[0])[4 * c + t];
    uint4 &a = keys[2 * c], &b = keys[2 * c + 1];
    const bool low = p == g, high = p == g + 8;
    a = {low ? k.x : a.x, high ? k.x : a.y, low ? k.y : a.z, high ? k.y : a.w};
    b = {low ? k.z : b.x, high ? k.z : b.y, low ? k.w : b.z, high ? k.w : b.w};
  }
  // Selectors that keep a register, or replace one half of it with the first or the second half of another.
  const auto selector = [&](u32 first, u32 half) {
    return p == first ? 0x3200 | half : p == first + 1 ? half << 8 | 0x10 : 0x3210;
  };
  const uint4 s = {selector(2 * t, 0x54), selector(2 * t, 0x76), selector(2 * t + 8, 0x54),
                   selector(2 * t + 8, 0x76)};
#pragma unroll
  for (int j = 0; j < kHeadMmas; ++j) {
    const half2 v = stash[1][g * kHeadMmas + j];
    uint4& a = values[j];
    a = {__byte_perm(a.x, v, s.x), __byte_perm(a.y, v, s.y), __byte_perm(a.z, v, s.z),
         __byte_perm(a.w, v, s.w)};
  }
}
