// How a projection's input travels from the blocks that make it to all the blocks that read it.
//
// Eight consecutive f16 values of one row are a *word*: a 128-bit scalar, stored and loaded atomically, and
// exactly one lane's B operand for a group of 32 inputs. The XOR of its first two registers carries a
// message:
//
//   bit 0    the *phase*, which flips with every write to this word
//   bit 16   *wide*: the word would overflow f16, so it holds its values divided by 4096
//
// Where such a bit comes out wrong, the smaller of the two values behind it rounds the other way. So the
// message takes no space, and the large values that dominate a product keep their full precision.
//
// A reader polls until it sees the phase that it expects. That needs no fence, because the word is its own
// flag. Nothing overwrites a word too early, because its next value depends on the output of every reader.
// One bit is enough, because each reader of a word reads every write to it within a step, and a grid barrier
// ends the step.
#pragma once
#include "sync.cuh"

constexpr float kPrescale = 16.0f;  // keeps small activations clear of f16's subnormals
constexpr float kWideFactor = 4096.0f;
constexpr u32 kPhaseBit = 1, kWideBit = 1 << 16;

// Each buffer is written once a layer, and starts a step at phase 0.
INLINE u32 phase_of(int layer) { return layer < kPhasedLayers ? ~layer & 1 : 0; }

// For buffers whose readers change from step to step: a full counter of layers.
INLINE u32 layer_tag(int layer) { return shared().step.epoch * kLayers + layer + 1; }

INLINE u32 message_of(const uint4& word) { return word.x ^ word.y; }

INLINE uint4 to_word(const float (&v)[8], u32 phase) {
  const float peak = fmaxf(fmaxf(fmaxf(fabsf(v[0]), fabsf(v[1])), fmaxf(fabsf(v[2]), fabsf(v[3]))),
                           fmaxf(fmaxf(fabsf(v[4]), fabsf(v[5])), fmaxf(fabsf(v[6]), fabsf(v[7]))));
  const bool wide = peak > 65000.0f / kPrescale;
  const float s = wide ? kPrescale / kWideFactor : kPrescale;
  half2 nearest[2], other[2];  // the two f16s on either side of each value
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    nearest[i] = to_half2(v[2 * i] * s, v[2 * i + 1] * s);
    other[i] = 2 * truncate_to_half2(v[2 * i] * s, v[2 * i + 1] * s) + 0x00010001 - nearest[i];
  }
  // Compared as integers, a NaN is the larger, and survives.
  const auto less = [&](int i) { return __float_as_uint(v[i]) << 1 < __float_as_uint(v[i + 2]) << 1; };
  const u32 first_is_smaller = (less(0) ? 0x0000ffff : 0) | (less(1) ? 0xffff0000 : 0);
  const u32 wrong =
      ((nearest[0] ^ nearest[1] ^ (wide ? phase | kWideBit : phase)) & (kPhaseBit | kWideBit)) * 0xffff;
  const auto pick = [&](int i, u32 mask) { return (other[i] & mask) | (nearest[i] & ~mask); };
  return {pick(0, wrong & first_is_smaller), pick(1, wrong & ~first_is_smaller), to_half2(v[4] * s, v[5] * s),
          to_half2(v[6] * s, v[7] * s)};
}

// A row's sum of squares travels beside its words, as one f32 for each tile with the phase in its lowest bit.
INLINE void send_square(u32* square, float sum, u32 phase) {
  store_relaxed(square, and_or(__float_as_uint(sum), ~kPhaseBit, phase));
}

// Polling a word while it is being written slows both sides, so producers also count their tiles, and readers
// watch the count first. It is a hint with no fence: the phases still decide.
enum Channel { kToQkv, kToGateUp, kToDown, kNoChannel };

INLINE void announce(const Launch& launch, Channel channel, u32 tiles) {
  if (kAnnounce == 1 && thread_id() == 0) add_relaxed(launch.workspace->announced[channel][0], tiles);
  if (kAnnounce == 2 && thread_id() < tiles)
    add_relaxed(launch.workspace->announced[channel][own_tile(thread_id()) / 16 % kWarps], 1);
  if (kAnnounce == 3 && thread_id() < kWarps)
    add_relaxed(launch.workspace->announced[channel][thread_id()], tiles);
}

// Waits for write number `writes` of this step.
template <int Tiles>
INLINE void await_announcement(const Launch& launch, Channel channel, u32 writes) {
  const u32 warp = uniform_warp_id();
  const u32 tiles = kAnnounce != 2 ? Tiles : Tiles / 128 * 16 + min(max(Tiles % 128 - int(warp) * 16, 0), 16);
  const u32 target = (shared().step.epoch * kLayers + writes) * tiles;
  const u32* count = launch.workspace->announced[channel][kAnnounce == 2   ? warp
                                                          : kAnnounce == 3 ? block_id() % kWarps
                                                                           : 0];
  if (kAnnounce == 2 || warp == kWarps - 1)
    for (Patience<kWaitActivations> patience{launch}; int(load_relaxed(count) - target) < 0;)
      patience.spend();
  if (kAnnounce != 2) sync_block();
}

// One stage's input: the kMaxRows rows of `words` and, when the stage normalises, of `squares`.
template <int Cols, bool Normed>
struct Inbox {
  static constexpr int kUnits = ceil_div(Cols, kUnitCols);
  static constexpr bool kNormed = Normed;
  const uint4* words;
  const u32* squares;
  u32 phase;
  Channel channel;
  u32 writes;
};

// The B operands for `Units` units, a block's width apart. Column g of column group c is row 8c + g.
template <int Units>
struct Operands {
  uint4 x[Units][kColumnGroups][kGroups];
  // Two bits for each unit and column group: whether the columns 2t and 2t + 1 are divided by kWideFactor.
  u32 wide;

  // Waits for the units from `first` on, and adds this lane's part of their squares to `squares`.
  template <int Cols, bool Normed>
  INLINE void receive(const Launch& launch, const Inbox<Cols, Normed>& inbox, int first,
                      float (&squares)[kColumnGroups]) {
    constexpr int kUnits = Inbox<Cols, Normed>::kUnits;
    const int rows = shared().step.rows, lane = lane_id(), t = lane % 4;
    Patience<kWaitActivations> patience{launch};
    if (kTagged && kAnnounce && inbox.channel != kNoChannel) {
      if (first < kWarps) await_announcement<Cols / kTile>(launch, inbox.channel, inbox.writes);
    } else if (kTagged && rows >= kScoutRows && first < min_of(kUnits, kWarps)) {
      // Polling everything would crowd out the stores that it waits for. Watch one word until it arrives.
      const uint4* word = inbox.words + (rows - 1) * kUnits * 32 + first * 32;
      while ((message_of(load_relaxed(word)) ^ inbox.phase) & kPhaseBit) patience.spend();
    }

    u32 flags;
    uint4 sums[Units][kColumnGroups] = {};
    each([&](int u, int c) {
#pragma unroll
      for (uint4& word : x[u][c]) word = {};
    });
    const auto row = [&](int c) { return 8 * c + lane / 4; };
    const auto unit = [&](int u) { return first + u * kWarps; };
    const auto live = [&](int u, int c) {
      return row(c) < rows && (kUnits % (Units * kWarps) == 0 || unit(u) < kUnits);
    };
    const auto inside = [&](int u, int col) {
      return Cols % kUnitCols == 0 || unit(u) * kUnitCols + col < Cols;
    };
    for (;; patience.spend()) {
      each([&](int u, int c) {
        if (!live(u, c)) return;
        const u32 at = (row(c) * kUnits + unit(u)) * 32;
#pragma unroll
        for (int group = 0; group < kGroups; ++group)
          if (inside(u, group * 32)) x[u][c][group] = load_relaxed(inbox.words + at + t + group * 4);
        if constexpr (Normed) sums[u][c] = load_relaxed_four(inbox.squares + at / 2 + t * 4);
      });
      u32 stale = flags = 0;
      each([&](int u, int c) {
        const u32 phase = live(u, c) ? inbox.phase : 0;
#pragma unroll
        for (int group = 0; group < kGroups; ++group)
          flags |= xor_three(x[u][c][group].x, x[u][c][group].y, inside(u, group * 32) ? phase : 0);
        if constexpr (Normed) {
          const auto check = [&](u32 sum, int tile) {
            stale |= xor_three(sum, 0, inside(u, (t * 4 + tile) * kTile) ? phase : 0);
          };
          check(sums[u][c].x, 0), check(sums[u][c].y, 1), check(sums[u][c].z, 2), check(sums[u][c].w, 3);
        }
      });
      if (!kTagged || !__any_sync(kAllLanes, (flags | stale) & kPhaseBit)) break;
      if constexpr (kPollPause) sleep_ns(kPollPause);
    }

    wide = 0;
    if (__builtin_expect(__any_sync(kAllLanes, flags & kWideBit), 0))
      each([&](int u, int c) { wide |= widen(x[u][c]) << 2 * (u * kColumnGroups + c); });
    each([&](int u, int c) {
      if constexpr (Normed) {
        const uint4 s = sums[u][c];
        squares[c] +=
            (__uint_as_float(s.x) + __uint_as_float(s.y)) + (__uint_as_float(s.z) + __uint_as_float(s.w));
      }
    });
  }

 private:
  template <class Use>
  static INLINE void each(Use use) {
#pragma unroll
    for (int i = 0; i < Units * kColumnGroups; ++i) use(i / kColumnGroups, i % kColumnGroups);
  }

  // Brings all of a row's words in this unit to the scale of its wide ones. Returns the two bits of `wide`.
  static INLINE u32 widen(uint4 (&words)[kGroups]) {
    u32 flags = 0;
#pragma unroll
    for (const uint4& w : words) flags |= message_of(w);
    const u32 ballot = __ballot_sync(kAllLanes, flags & kWideBit);
    const auto is_wide = [&](u32 column) { return (ballot >> 4 * column & 15) != 0; };
    constexpr half2 kOne = 0x3c003c00, kOneOver4096 = 0x0c000c00;
    const half2 narrow = is_wide(lane_id() / 4) ? kOneOver4096 : kOne;
#pragma unroll
    for (uint4& w : words) {
      const half2 s = message_of(w) & kWideBit ? kOne : narrow;
      w = {half2_mul(w.x, s), half2_mul(w.y, s), half2_mul(w.z, s), half2_mul(w.w, s)};
    }
    return is_wide(lane_id() % 4 * 2) | is_wide(lane_id() % 4 * 2 + 1) << 1;
  }
};
