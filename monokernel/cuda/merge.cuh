// Merges each query's splits, in split order.
//
// A split's *partial* is its normalised output and the log of its softmax weight. It travels in words of
// {four f16 values, f32 log2 of the weight, tag}, for which readers poll whatever the hand-over.
#pragma once
#include "handover.cuh"
#include "trace.cuh"

constexpr float kNoScore = -1e30f;  // finite, so that differences of it are too

// The word with dimensions 4 * quad to 4 * quad + 3. Their order lets both sides use whole sectors.
INLINE uint4* partial_word(const Launch& launch, u32 row, u32 head, u32 split, u32 quad) {
  return launch.partials + u64((row * kHeads + head) * launch.max_splits + split) * (kHeadDim / 4) +
         (quad / 8 * 8 + quad % 2 * 4 + quad / 2 % 4);
}

// Dimension d of the eight in a lane's two words.
INLINE float value_of(const uint4 (&words)[2], int d) {
  const half2 pair = d / 2 % 2 ? words[d / 4].y : words[d / 4].x;
  return d % 2 ? second_of(pair) : first_of(pair);
}

// For one row with few splits, every block of the output projection merges them for itself, which saves a
// hand-over.
constexpr int kFewSplits = max_of(4, 512 / kSplit);
INLINE bool merges_late() {
  const Step& step = shared().step;
  return kMergeLate && kRows == 8 && kQueryWidth <= kHeldUnits * kWarps * kUnitCols &&
         __all_sync(kAllLanes, step.rows == 1 && step.position[0] < kFewSplits * kSplit);
}

// Reads the partials and writes the output projection's input. A warp merges 32 dimensions of one query: each
// lane takes the eight of one word, from every eighth split.
INLINE void merge_splits(const Launch& launch, int layer) {
  constexpr int kHeld = 4, kParts = kQueryWidth / 32;
  const Step& step = shared().step;
  const int g = lane_id() / 4, t = lane_id() % 4;
  const u32 tag = layer_tag(layer);
  if (merges_late()) return;
  stamp(launch, layer, kStageMerge, kBegin);
  for (u32 item = (kWarps - 1 - uniform_warp_id()) * kBlocks + block_id(); item < step.rows * kParts;
       item += kWarps * kBlocks) {
    const u32 row = item / kParts, head = item % kParts / (kHeadDim / 32), part = item % (kHeadDim / 32);
    const u32 dim = head * kHeadDim + 32 * part + 8 * t;
    const int splits = u32(step.position[row]) / kSplit + 1;
    const uint4* words = partial_word(launch, row, head, g, 8 * part + 2 * t);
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
              held[i][half] = load_relaxed(words + (first + 8 * i) * (kHeadDim / 4) + 4 * half);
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
        weight += w;
#pragma unroll
        for (int d = 0; d < 8; ++d) out[d] = fmaf(w, value_of(pair, d), out[d]);
      }
    }
    const float s = fast_reciprocal(lanes_sum<4>(weight));
#pragma unroll
    for (float& x : out) x = lanes_sum<4>(x) * s;
    if (g == 0)
      store_relaxed(launch.workspace->attended + word_index(row, dim / 8), to_word(out, phase_of(layer)));
  }
  stamp(launch, layer, kStageMerge, kEnd);
}

// The very word that `merge_splits` would send for the eight dimensions from `dim` on.
INLINE uint4 merged_word(const Launch& launch, int layer, u32 dim) {
  const u32 tag = layer_tag(layer), last = u32(shared().step.position[0]) / kSplit;
  const uint4* words = partial_word(launch, 0, dim / kHeadDim, 0, dim % kHeadDim / 4);
  uint4 held[kFewSplits][2];
#pragma unroll
  for (int i = 0; i < 2 * kFewSplits; ++i)
    held[i / 2][i % 2] = {0, 0, __float_as_uint(minus_infinity()), i / 2 <= last ? ~tag : tag};
  for (Patience<kWaitPartials> patience{launch};; patience.spend()) {
    u32 stale = 0;
#pragma unroll
    for (int i = 0; i < 2 * kFewSplits; ++i)
      if (uint4& word = held[i / 2][i % 2]; word.w != tag)
        word = load_relaxed(words + i / 2 * (kHeadDim / 4) + i % 2 * 4);
#pragma unroll
    for (const auto& pair : held) stale |= (pair[0].w ^ tag) | (pair[1].w ^ tag);
    if (!__any_sync(kAllLanes, stale)) break;
  }
  float peak = kNoScore, w[kFewSplits], out[8];
#pragma unroll
  for (const auto& pair : held) peak = fmaxf(peak, __uint_as_float(pair[0].z));
#pragma unroll
  for (int i = 0; i < kFewSplits; ++i) w[i] = fast_exp2(__uint_as_float(held[i][0].z) - peak);
  const float s = fast_reciprocal(tree_sum<kFewSplits>([&](int i) { return w[i]; }));
#pragma unroll
  for (int d = 0; d < 8; ++d)
    out[d] = s * tree_sum<kFewSplits>([&](int i) { return fmaf(w[i], value_of(held[i], d), 0.0f); });
  return to_word(out, phase_of(layer));
}

// The output projection's input.
struct Attended : Inbox<kQueryWidth, false> {
  int layer;
};

template <int Units>
INLINE void receive(Operands<Units>& operands, const Launch& launch, const Attended& inbox, int first) {
  if (!merges_late()) return operands.receive(launch, inbox, first);
  uint4 words[Units];
#pragma unroll
  for (int u = 0; u < Units; ++u) {
    const u32 dim = (first + u * kWarps) * kUnitCols + 8 * lane_id();
    const uint4 word = merged_word(launch, inbox.layer, min(dim, kQueryWidth - 8));
    words[u] = dim < kQueryWidth ? word : uint4{};
  }
  operands.spread(words);
}
