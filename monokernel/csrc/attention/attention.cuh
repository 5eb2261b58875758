// Attention on tensor cores. A block takes one work item at a time, with up to 64 queries as the rows of its
// mmas. Each warp has its own keys for Q K^T and its own dimensions for P V, so every stored byte is loaded
// once.
#pragma once
#include "attention/heads.cuh"
#include "attention/kv.cuh"
#include "attention/merge.cuh"
#include "attention/requests.cuh"
#include "attention/schedule.cuh"
#include "common/block.cuh"
#include "common/handover.cuh"
#include "common/ptx.cuh"
#include "common/shapes.cuh"
#include "common/shared.cuh"
#include "common/tile.cuh"
#include "common/trace.cuh"
#include "common/types.cuh"
#include "common/warp.cuh"
#include "common/window.cuh"
#include "config.cuh"

namespace mk::attention {

// In each tile of 16 queries, a lane has the *low* query g and the *high* query g + 8.
struct Attention : CacheReader {
  const int batch;

  struct Softmax {
    float scores[kWarpTiles][kQueryTiles][2][4] = {}, maxima[kQueryTiles][2] = {};
  };

  // Leaves each query's highest score in each tile in shared memory.
  INLINE void score(const WorkItem& item, const HeldKeys& keys, Softmax& softmax) const {
    each_of_warp<kSplitTiles>(
        warp, [&](int nth, u32 tile) { score_tile(item, tile, keys.tiles[nth], softmax.scores[nth]); });
  }

  // Turns the scores into softmax weights, and leaves them in shared memory as A fragments.
  INLINE void exponentiate(const WorkItem& item, Softmax& softmax) const {
    each_query_tile(item, [&](int query_tile) {
      f16x2 weights[kWarpTiles][2][2];
#pragma unroll
      for (int high = 0; high < 2; ++high) {
        const u32 query = 16 * query_tile + 8 * high + lane_id() / 4;
        const float maximum = softmax.maxima[query_tile][high] = maximum_of(query);
        if (kParksMaxima && thread_id() < 32 && lane_id() % 4 == 0) parked_maximum(query) = maximum;
#pragma unroll
        for (int i = 0; i < 2 * kWarpTiles; ++i) {
          const float* scores = softmax.scores[i / 2][query_tile][i % 2] + 2 * high;
          weights[i / 2][i % 2][high] =
              to_f16x2(fast_exp2(scores[0] - maximum), fast_exp2(scores[1] - maximum));
        }
      }
      each_of_warp<kSplitTiles>(warp, [&](int nth, u32 tile) {
        const auto& w = weights[nth];
        shared().attention.weights[query_tile][tile][lane_id()] = {w[0][0], w[0][1], w[1][0], w[1][1]};
      });
    });
  }

  // Sends this warp's dimensions of each query's partial.
  INLINE void multiply_values(const WorkItem& item, const HeldValues& values, const Softmax& softmax) const {
    each_of_warp<kHeadMmas>(warp, [&](int nth, u32 dim_tile) {
      multiply_dim_tile(item, dim_tile, values.dim_tiles[nth], softmax);
    });
  }

 private:
  INLINE void score_tile(const WorkItem& item, u32 tile, const StoredKeys& stored,
                         float (&scores)[kQueryTiles][2][4]) const {
    const int g = lane_id() / 4, t = lane_id() % 4;
    uint4 keys[kHeadMmas / 2][2];
#pragma unroll
    for (int i = 0; i < kHeadMmas; ++i) keys[i / 2][i % 2] = stored.fragment(i / 2, i % 2);
    if (item.cached < kSplit) {
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const u32 row = newest_row(item, tile * kTile + 8 * m + g);
#pragma unroll
        for (int c = 0; c < kHeadMmas / 2; ++c)
          if (row < kRows)
            keys[c][m] = reinterpret_cast<const uint4*>(shared().attention.newest[row][0])[4 * c + t];
      }
    }
    each_query_tile(item, [&](int query_tile) {
      float even[2][4] = {}, odd[2][4] = {};
#pragma unroll
      for (int c = 0; c < kHeadMmas / 2; ++c) {
        const auto& queries = shared().attention.queries[query_tile];
        const uint4 first = queries[2 * c][lane_id()], second = queries[2 * c + 1][lane_id()];
#pragma unroll
        for (int m = 0; m < 2; ++m)
          mma(even[m], first, keys[c][m].x, keys[c][m].y), mma(odd[m], second, keys[c][m].z, keys[c][m].w);
      }
#pragma unroll
      for (int high = 0; high < 2; ++high) {
        const int query = 16 * query_tile + 8 * high + g;
        const int ahead = shared().step.position[row_of(query) % kRows] - (item.start + tile * kTile + 2 * t);
        float maximum = kNoScore;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int m = i / 2, at = 2 * high + i % 2;
          const int offset = 8 * m + i % 2;
          const bool seen = offset <= ahead && (!kWindow || offset > ahead - reach_of(has_window(layer)));
          scores[query_tile][m][at] = seen ? even[m][at] + odd[m][at] : minus_infinity();
          maximum = fmaxf(maximum, scores[query_tile][m][at]);
        }
        maximum = warp_max<1, 4>(maximum);
        if (t == 0) shared().attention.maxima[query][tile] = maximum;
      }
    });
  }

  static INLINE float& parked_maximum(u32 query) {
    return shared().attention.maxima[query][kParksMaxima * kSplitTiles];
  }

  static INLINE float maximum_of(u32 query) {
    const auto* all = reinterpret_cast<const float4*>(shared().attention.maxima[query]);
    const auto highest = [](float4 v) { return fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)); };
    float maximum = highest(all[0]);
#pragma unroll
    for (int i = 1; i < kSplitTiles / 4; ++i) maximum = fmaxf(maximum, highest(all[i]));
    return maximum;
  }

  INLINE void multiply_dim_tile(const WorkItem& item, u32 dim_tile, const StoredValues (&stored)[kSplitTiles],
                                const Softmax& softmax) const {
    uint4 values[kSplitTiles];
#pragma unroll
    for (int tile = 0; tile < kSplitTiles; ++tile) values[tile] = stored[tile].fragment();
    if (item.cached < kSplit) add_newest_values(item, dim_tile, values);
    each_query_tile(item, [&](int query_tile) {
      constexpr f16x2 kOnes = 0x3c003c00;
      float sums[2][3][4] = {};  // two chains of: even dimensions, odd dimensions, and the weights themselves
#pragma unroll
      for (int tile = 0; tile < kSplitTiles; ++tile) {
        const uint4 weights = shared().attention.weights[query_tile][tile][lane_id()];
        mma(sums[tile % 2][0], weights, values[tile].x, values[tile].y);
        mma(sums[tile % 2][1], weights, values[tile].z, values[tile].w);
        mma(sums[tile % 2][2], weights, kOnes, kOnes);
      }
      const auto sum = [&](int which, int at) { return sums[0][which][at] + sums[1][which][at]; };
#pragma unroll
      for (int high = 0; high < 2; ++high) {
        const u32 query = 16 * query_tile + 8 * high + lane_id() / 4, row = row_of(query);
        const float weight = sum(2, 2 * high), s = fast_reciprocal(weight);
        const auto pair = [&](int at) { return to_f16x2(sum(0, at) * s, sum(1, at) * s); };
        if (item.rows >> row & 1)
          store_relaxed(
              partial_packet(launch, row, kv_head * kQueryGroup + query % kQueryGroup,
                             u32(item.start) / kSplit, 4 * dim_tile + lane_id() % 4),
              {pair(2 * high), pair(2 * high + 1),
               __float_as_uint((kParksMaxima ? parked_maximum(query) : softmax.maxima[query_tile][high]) +
                               fast_log2(weight)),
               layer_tag(layer)});
      }
    });
  }

  // Opaque, or a mask and an address for each of the batch's rows would be held through the loop over items.
  INLINE u32 first_row() const { return kBatches > 1 ? materialize(batch * kBatchRows) : 0; }
  INLINE u32 row_of(u32 query) const { return first_row() + query / kQueryGroup; }

  // Queries that share a tile with the item's but are not among them give junk, which stays in their own
  // rows.
  template <class Use>
  INLINE void each_query_tile(const WorkItem& item, Use use) const {
#pragma unroll
    for (int query_tile = 0; query_tile < kQueryTiles; ++query_tile) {
      const u32 rows = (2u << (16 * query_tile + 15) / kQueryGroup) - (1u << 16 * query_tile / kQueryGroup);
      if (kQueryTiles == 1 || item.rows >> first_row() & rows) use(query_tile);
    }
  }

  // The row whose new key and value stand at `offset` in the split, or a number that is no row.
  static INLINE u32 newest_row(const WorkItem& item, int offset) {
    const u32 nth = offset - item.cached;
    return nth < __popc(item.rows) ? __ffs(item.rows) - 1 + nth : ~0u;
  }

  // New positions span at most two tiles. Whatever a page holds past its cached ones is cleared: 0 * NaN is
  // NaN.
  static INLINE void add_newest_values(const WorkItem& item, u32 dim_tile, uint4 (&values)[kSplitTiles]) {
    const int first_tile = item.cached / kTile, old = item.cached % kTile;
    f16x2 pairs[4];
    u32 is_old[2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int place = lane_id() % 4 * 2 + i / 2 * 8 + i % 2;
      const u32 row = newest_row(item, item.cached + (place - old & 15));
      pairs[i] = row < kRows ? shared().attention.newest[row][1][8 * dim_tile + lane_id() / 4] : 0;
      is_old[i / 2] |= place < old ? 0xffffu << i % 2 * 16 : 0;
    }
    // Where the first tile has an old position, this fragment has a new one of the second tile.
    const uint4 fresh = {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410),
                         __byte_perm(pairs[0], pairs[1], 0x7632), __byte_perm(pairs[2], pairs[3], 0x7632)};
    const auto blend = [&](uint4& v, int tile, auto pick) {
      if (tile == first_tile)
        v = {pick(v.x, fresh.x, is_old[0]), pick(v.y, fresh.y, is_old[1]), pick(v.z, fresh.z, is_old[0]),
             pick(v.w, fresh.w, is_old[1])};
    };
#pragma unroll
    for (int tile = 0; tile < kSplitTiles; ++tile)
      blend(values[tile], tile,
            [](u32 stored, u32 newest, u32 mask) { return (stored & mask) | (newest & ~mask); });
    if (old + __popc(item.rows) <= kTile) return;
#pragma unroll
    for (int tile = 1; tile < kSplitTiles; ++tile)
      blend(values[tile], tile - 1, [](u32, u32 newest, u32 mask) { return newest & mask; });
  }
};

// Works through a list from `item` on. Each item's keys and values are requested kHeldItems items ahead of
// their use. For the `first` that a batch has, that is before any query exists.
INLINE void attend_items(const Attention& attention, WorkItem item, bool first) {
  const Launch& launch = attention.launch;
  const int layer = attention.layer;
  constexpr int kDepth = Requested<HeldKeys>::kDepth;
  Requested<HeldKeys> keys;
  Requested<HeldValues> values;
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    const WorkItem coming = i ? item.later(i) : item;
    keys.push(attention.keys(coming));
    if constexpr (kHeldItems > 0) values.push(attention.values(coming));
  }
  if (first) {
    sync_block();  // those tiles are read before their new positions are written
    stage_heads(launch, layer, attention.kv_head, attention.batch);
    sync_block();  // the queries and the new keys and values are there
    stamp(launch, layer, kStageAttend, kReceived);
  }
#pragma unroll 1
  for (int done = first ? 0 : kPrefetchedItems;; ++done) {
    const WorkItem next = item.later(1), wanted = kDepth > 1 ? item.later(kDepth) : next;
    if (kKvPrefetch != kInAttention && next.rows) attention.prefetch(item.later(kDepth + 1));
    Attention::Softmax softmax;
    attention.score(item, keys.oldest(), softmax);
    kHeldItems == 0 ? values.push(attention.values(item)) : keys.push(attention.keys(wanted));
    sync_block();  // every tile's maxima are there, and the last item's weights have been read
    attention.exponentiate(item, softmax);
    sync_block();  // the weights are there, and the maxima have been read
    attention.multiply_values(item, values.oldest(), softmax);
    // This block will have the same item in the next layer, unless only one of the two has a window.
    if (kKvPrefetch == kInAttention && done < kPrefetchedItems && layer + 1 < kLayers &&
        has_window(layer + 1) == has_window(layer))
      CacheReader{launch, layer + 1, attention.kv_head, attention.warp}.prefetch(item);
    if (!next.rows) break;
    kHeldItems == 0 ? keys.push(attention.keys(next)) : values.push(attention.values(wanted));
    item = next;
  }
  stamp(launch, layer, kStageAttend, kComputed);
  sync_block();  // the weights have been read, before anything else uses their memory
}

INLINE void attend_batch(const Launch& launch, int layer, u32 kv_head, int batch) {
  const ItemList* list = &schedule_of(layer).first_items[batch];
#pragma unroll 1
  for (bool first = true;;) {
    // Opaque, or the item loop's addresses would be computed before this loop, and held through
    // `stage_heads`.
    const Attention attention{{launch, int(materialize(layer)), materialize(kv_head)}, batch};
    if (const WorkItem item(list->items); item.rows) attend_items(attention, item, first), first = false;
    const u32 rest = uniform(list->rest);
    if (__builtin_expect(!rest, 1)) return;
    sync_block();  // the last list has been read
    if (attention.warp == 0) list_items(launch, shared().later_items, rest, batch, has_window(layer));
    sync_block();  // and the next is written
    list = &shared().later_items;
  }
}

// Reads q, k and v. Writes the KV cache and the partials.
INLINE void attend(const Launch& launch, int layer) {
  stamp(launch, layer, kStageAttend, kBegin);
  u32 kv_head = HeadBlocks().kv_head;
#pragma unroll 1
  do {
#pragma unroll 1
    for (int batch = 0; batch < kBatches; ++batch) attend_batch(launch, layer, kv_head, batch);
  } while (kParallelHeads < kKvHeads && (kv_head += kParallelHeads) < kKvHeads);
  prefetch_next_layer<kAfterAttention>(launch, layer);
  stamp(launch, layer, kStageAttend, kEnd);
}

}  // namespace mk::attention
