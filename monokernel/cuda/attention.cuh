// Attention on tensor cores: scores = K Q^T and output = V^T P, with a query in each of the eight columns.
//
// For each split, an item sends a *partial*: the split's normalised output and the log of its softmax weight.
// A second pass merges a query's partials in split order. A partial's word is {four f16 values, f32 log2 of
// the weight, tag}.
#pragma once
#include "splits.cuh"
#include "trace.cuh"

constexpr float kNoScore = -1e30f;  // finite, so that differences of it are too

INLINE uint4* partial_words(const Launch& launch, u32 row, u32 head, u32 split) {
  return launch.partials + u64((row * kHeads + head) * launch.max_splits + split) * (kHeadDim / 4);
}

// Leaves the item's queries in this warp's scratch, scaled so that scores are in units of log2.
INLINE void stage_queries(const Launch& launch, int layer, const Item& item) {
  auto& queries = shared().warp[warp_id()].queries;
#pragma unroll 1
  for (int r = 0; r < item.rows; ++r) {
    const int row = item.first_row + r;
    const Rotation rotation(launch, layer, 0, item.position + r);
    HeadVectors<kQueryGroup> raw;
    raw.receive(launch, layer, row, item.kv_head * kQueryGroup, 1);
#pragma unroll
    for (int h = 0; h < kQueryGroup; ++h) {
      half2 query[kLanePairs];
      rotation.apply(raw.x[h], kScoreScale, query);
#pragma unroll
      for (int i = 0; i < kLanePairs; ++i) queries[r * kQueryGroup + h][lane_id() + 32 * i] = query[i];
    }
  }
  __syncwarp();  // before other lanes read them
}

INLINE void load_operands(uint4 (&a)[kHeadMmas], const uint4* from) {
#pragma unroll
  for (int j = 0; j < kHeadMmas; ++j) a[j] = load_now(from + j * 32 + lane_id());
}

// Online softmax over one split. A lane keeps the columns 2t and 2t + 1; unused columns hold junk that stays
// in them.
struct Softmax {
  float peak[2] = {kNoScore, kNoScore}, weight[2] = {}, out[kHeadMmas][4] = {};

  // `ahead[c]` is how far column c's own position lies past the tile's first; later positions are masked.
  INLINE void add_tile(float (&scores)[4], const int (&ahead)[2], const uint4 (&values)[kHeadMmas]) {
    const int g = lane_id() / 4;
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const float low = g <= ahead[c] ? scores[c] : minus_infinity();
      const float high = g + 8 <= ahead[c] ? scores[c + 2] : minus_infinity();
      const float raised = fmaxf(peak[c], lanes_max<4>(fmaxf(low, high)));
      const float shrink = raised == peak[c] ? 1.0f : fast_exp2(peak[c] - raised);
      peak[c] = raised;
      scores[c] = fast_exp2(low - raised);
      scores[c + 2] = fast_exp2(high - raised);
      weight[c] = fmaf(weight[c], shrink, scores[c] + scores[c + 2]);
#pragma unroll
      for (int j = 0; j < kHeadMmas; ++j) out[j][c] *= shrink, out[j][c + 2] *= shrink;
    }
    const half2 p0 = transpose(to_half2(scores[0], scores[1])),
                p1 = transpose(to_half2(scores[2], scores[3]));
#pragma unroll
    for (int j = 0; j < kHeadMmas; ++j) mma(out[j], values[j], p0, p1);
  }

  INLINE void finish() { weight[0] = lanes_sum<4>(weight[0]), weight[1] = lanes_sum<4>(weight[1]); }

  // Word 8q + g holds the four dimensions from g * kHeadDim / 8 + 4q on, so that each store fills its
  // sectors.
  INLINE void send(uint4* words, int c, u32 tag) const {
    const float s = fast_reciprocal(weight[c]);
    const u32 log_weight = __float_as_uint(peak[c] + fast_log2(weight[c]));
#pragma unroll
    for (int j = 0; j < kHeadMmas; j += 2)
      store_relaxed(words + lane_id() / 4 + 4 * j,
                    {to_half2(out[j][c] * s, out[j][c + 2] * s),
                     to_half2(out[j + 1][c] * s, out[j + 1][c + 2] * s), log_weight, tag});
  }
};

// A page may hold anything past its last position, and 0 * NaN is NaN.
INLINE void clear_values_from(int unused, uint4 (&values)[kHeadMmas]) {
  const auto mask = [&](int p) { return (p < unused ? 0xffffu : 0) | (p + 1 < unused ? 0xffff0000u : 0); };
  const u32 near = mask(lane_id() % 4 * 2), far = mask(lane_id() % 4 * 2 + 8);
#pragma unroll
  for (uint4& v : values) v = {v.x & near, v.y & near, v.z & far, v.w & far};
}

// Every warp calls this at least once, with an empty item if it has none, so that all meet the block barrier
// when `sync` asks for it.
INLINE void attend_item(const Launch& launch, int layer, const Item& item, bool sync, bool first_item) {
  const int start = item.start, end = item.end;
  const auto tile_at = [&](int layer, int p) {
    return kv_tile(launch, layer, kv_tile_index(launch, item.slot, item.kv_head, p));
  };
  // Long spans keep enough loads in flight by themselves, and would flush L2.
  const bool prefetches = shared().runs.span <= kLongSplit;
  const auto prefetch = [&](const uint4* tile) { prefetch_to_l2(tile, kKvTileWords * sizeof(uint4)); };
  const uint4* tile = nullptr;
  uint4 keys[kHeadMmas] = {}, values[kHeadMmas] = {};
  const auto load_first_tile = [&] {
    load_operands(keys, tile), load_operands(values, tile + kHeadMmas * 32);
  };
  if (start < end) {
    tile = kv_tile(launch, layer, item.first_tile);
    if (item.source != kAppended) load_first_tile();  // it need not wait for the queries
#pragma unroll 1
    for (int p = start + kTile; prefetches && p < end; p += kTile) prefetch(tile_at(layer, p));
    stage_queries(launch, layer, item);
  }
  if (sync) sync_block();  // the block's new keys and values are written
  if (start >= end) return;
  if (item.source == kAppended) load_first_tile();
  if (item.source == kStashed) patch_tile(layer, item.position - start, keys, values);
  stamp(launch, layer, kStageAttend, kReceived);

  const u32 t = lane_id() % 4;
  const int row_of[2] = {int(2 * t / kQueryGroup), int((2 * t + 1) / kQueryGroup)};
  const uint4* queries = reinterpret_cast<const uint4*>(shared().warp[warp_id()].queries[lane_id() / 4]) + t;
  int p = start;
#pragma unroll 1
  for (int split = item.split; p < end; ++split) {
    const int split_end = min(split_start(split + 1), end), first = p;
    Softmax softmax;
#pragma unroll 1
    do {
      const bool more = p + kTile < end;
      if (more) tile = tile_at(layer, p + kTile);
      float scores[4] = {}, odd[4] = {};
#pragma unroll
      for (int c = 0; c < kHeadMmas / 2; ++c) {
        const uint4 q = queries[4 * c];
        mma(scores, keys[2 * c], q.x, q.y);
        mma(odd, keys[2 * c + 1], q.z, q.w);
      }
      if (more) load_operands(keys, tile);
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i] += odd[i];
      if (end - p < kTile) clear_values_from(end - p, values);
      softmax.add_tile(scores, {item.position + row_of[0] - p, item.position + row_of[1] - p}, values);
      if (more) load_operands(values, tile + kHeadMmas * 32);
    } while ((p += kTile) < split_end);

    softmax.finish();
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const u32 head = item.kv_head * kQueryGroup + (2 * t + c) % kQueryGroup;
      if (row_of[c] < item.rows && item.position + row_of[c] >= first)
        softmax.send(partial_words(launch, item.first_row + row_of[c], head, split), c, layer_tag(layer));
    }
  }
  stamp(launch, layer, kStageAttend, kComputed);
  __syncwarp();  // the queries have been read, before anything else uses the scratch

  // This warp will start on the same positions in the next layer.
  if (prefetches && first_item && layer + 1 < kLayers)
#pragma unroll 1
    for (int p = start; p < min(end, start + kKvAhead); p += kTile) prefetch(tile_at(layer + 1, p));
}

// Reads q, k and v. Writes the KV cache and the partials.
INLINE void attend(const Launch& launch, int layer) {
  const Step& step = shared().step;
  stamp(launch, layer, kStageAttend, kBegin);
  // Rows go to the last warps first, and items to the first.
  const u32 warp = uniform_warp_id();
  const bool stashes = warp == kWarps - 1 && block_stashes();
  int turn = kWarps - 1 - warp;
  for (u32 owner = attention_block(); owner < shared().runs.count * kKvHeads; owner += kBlocks) {
    const Run run = shared().runs.run[owner / kKvHeads];
    for (; turn < run.rows; turn += kWarps) {
      KeyValue kv;
      kv.receive(launch, layer, run.first_row + turn, owner % kKvHeads);
      if (stashes)
        kv.stash(layer);
      else
        kv.append(launch, layer, run.first_row + turn, owner % kKvHeads);
    }
    turn -= run.rows;
  }

  Item* const items = shared().items[warp];
  u32 i = 0;
#pragma unroll 1
  do {
    attend_item(launch, layer, items[i], i == 0 && attention_block() < shared().runs.count * kKvHeads,
                i == 0);
    if (i > 0) plan_item(launch, items[i].next, items[2]);
    i = min(i + 1, 2);
  } while (items[i].rows);

  if (stashes) {  // The tile was read before the block barrier, so it may now be written.
    KeyValue kv;
    kv.unstash(layer);
    kv.append(launch, layer, shared().runs.run[attention_block() / kKvHeads].first_row,
              attention_block() % kKvHeads);
  }
  stamp(launch, layer, kStageAttend, kEnd);
}

// Reads the partials and writes the output projection's input. A warp merges 32 dimensions of one query: each
// lane takes the eight of one word, from every eighth split.
INLINE void merge_splits(const Launch& launch, int layer) {
  constexpr int kHeld = 4, kParts = kQueryWidth / 32;
  const Step& step = shared().step;
  const int g = lane_id() / 4, t = lane_id() % 4;
  const u32 tag = layer_tag(layer);
  stamp(launch, layer, kStageMerge, kBegin);
  for (u32 item = (kWarps - 1 - uniform_warp_id()) * kBlocks + block_id(); item < step.rows * kParts;
       item += kWarps * kBlocks) {
    const u32 row = item / kParts, head = item % kParts / (kHeadDim / 32), part = item % (kHeadDim / 32);
    const u32 holder = part % 2 * 4 + t, dim = head * kHeadDim + holder * (kHeadDim / 8) + part / 2 * 8;
    const int splits = split_of(step.position[row]) + 1;
    const uint4* words = partial_words(launch, row, head, g) + part / 2 * 16 + holder;
    float peak = kNoScore, weight = 0.0f, out[8] = {};
    const auto raise_peak = [&](float raised) {
      const float shrink = fast_exp2(peak - raised);
      peak = raised, weight *= shrink;
#pragma unroll
      for (float& x : out) x *= shrink;
    };
#pragma unroll 1
    for (int first = 0; first < splits; first += 8 * kHeld) {
      uint4 held[kHeld][2];
      for (Patience<kWaitPartials> patience{launch};; patience.spend()) {
        u32 stale = 0;
#pragma unroll
        for (int i = 0; i < kHeld; ++i) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            held[i][half] = {0, 0, __float_as_uint(minus_infinity()), tag};
            if (first + 8 * i + g < splits)
              held[i][half] = load_relaxed(words + (first + 8 * i) * (kHeadDim / 4) + 8 * half);
          }
        }
#pragma unroll
        for (const auto& pair : held) stale |= (pair[0].w ^ tag) | (pair[1].w ^ tag);
        if (!__any_sync(kAllLanes, stale)) break;
      }
      stamp(launch, layer, kStageMerge, kReceived);
      float raised = peak;
#pragma unroll
      for (const auto& pair : held) raised = fmaxf(raised, __uint_as_float(pair[0].z));
      raise_peak(lanes_max<4>(raised));
#pragma unroll
      for (const auto& pair : held) {
        const float w = fast_exp2(__uint_as_float(pair[0].z) - peak);
        const half2 values[4] = {pair[0].x, pair[0].y, pair[1].x, pair[1].y};
        weight += w;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          out[2 * i] = fmaf(w, first_of(values[i]), out[2 * i]);
          out[2 * i + 1] = fmaf(w, second_of(values[i]), out[2 * i + 1]);
        }
      }
    }
    const float s = fast_reciprocal(lanes_sum<4>(weight));
#pragma unroll
    for (float& x : out) x = lanes_sum<4>(x) * s;
    if (g == 0)
      store_relaxed(launch.workspace->attended + (row * ceil_div(kQueryWidth, kUnitCols) * 32 + dim / 8),
                    to_word(out, phase_of(layer)));
  }
  stamp(launch, layer, kStageMerge, kEnd);
}
