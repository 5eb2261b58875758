// A projection's input, as a warp receives it: packets (common/handover.cuh) that are its B fragments.
#pragma once
#include "common/handover.cuh"
#include "common/packet.cuh"
#include "common/ptx.cuh"
#include "common/shapes.cuh"
#include "common/shared.cuh"
#include "common/sync.cuh"
#include "common/tile.cuh"
#include "common/types.cuh"
#include "common/warp.cuh"
#include "config.cuh"

namespace mk::gemm {

// Where a stage's input arrives: `packets` and, when the stage normalises, `squares`.
template <int Cols, bool Normed>
struct Activations {
  static constexpr int kUnits = ceil_div(Cols, kUnitCols), kLastGroups = last_groups(Cols);
  static constexpr bool kNormed = Normed;
  const uint4* packets;
  const u32* squares;
  u32 phase;
};

// The lanes of one warp, over `Units` units of an input that lie a block's width apart. Column g of column
// tile c is row 8c + g.
template <int Units, int Cols>
struct InputSlice {
  static constexpr int kUnits = ceil_div(Cols, kUnitCols);
  int first, rows = shared().step.rows;

  INLINE int row(int c) const { return 8 * c + lane_id() / 4; }
  INLINE int unit(int u) const { return first + u * kWarps; }
  INLINE bool has(int u) const { return kUnits % (Units * kWarps) == 0 || unit(u) < kUnits; }
  INLINE bool live(int u, int c) const { return row(c) < rows && has(u); }
  INLINE u32 first_packet(int u) const { return packet_index(row(0), unit(u) * 32 + lane_id() % 4); }
  INLINE bool inside(int u, int col) const {
    return Cols % kUnitCols == 0 || unit(u) * kUnitCols + col < Cols;
  }
};

template <int Units, class Use>
INLINE void each_unit(Use use) {
#pragma unroll
  for (int i = 0; i < Units * kColumnTiles; ++i) use(i / kColumnTiles, i % kColumnTiles);
}

// The tiles' sums of squares that go with a warp's fragments. Many blocks write to each of their cache lines,
// so they are asked for only once the fragments have come, and checked after the product.
template <int Units>
struct Squares {
  uint4 sums[Units][kColumnTiles] = {};

  template <int Cols, bool Normed>
  INLINE void request(const Activations<Cols, Normed>& input, int first) {
    const InputSlice<Units, Cols> slice{first};
    each_unit<Normed * Units>([&](int u, int c) {
      if (slice.live(u, c))
        sums[u][c] = load_relaxed_four(input.squares +
                                       square_index(slice.row(c), slice.unit(u) * kTile + lane_id() % 4 * 4));
    });
  }

  // Leaves this warp's part of each row's total in shared memory.
  template <int Cols, bool Normed>
  INLINE void publish(const Launch& launch, const Activations<Cols, Normed>& input, int first) {
    if constexpr (!Normed) return;
    const InputSlice<Units, Cols> slice{first};
    for (SpinLimit<kWaitActivations> spin{launch};; spin.tick(), request(input, first)) {
      u32 stale = 0;
      each_unit<Units>([&](int u, int c) {
        const auto check = [&](u32 sum, int tile) {
          stale |= xor_three(
              sum, 0,
              slice.live(u, c) && slice.inside(u, (lane_id() % 4 * 4 + tile) * kTile) ? input.phase : 0);
        };
        check(sums[u][c].x, 0), check(sums[u][c].y, 1), check(sums[u][c].z, 2), check(sums[u][c].w, 3);
      });
      if (!kTagged || !__any_sync(kAllLanes, stale & kPhaseBit)) break;
    }
    float totals[kColumnTiles] = {};
    each_unit<Units>([&](int u, int c) {
      const uint4 s = sums[u][c];
      totals[c] +=
          (__uint_as_float(s.x) + __uint_as_float(s.y)) + (__uint_as_float(s.z) + __uint_as_float(s.w));
    });
#pragma unroll
    for (int c = 0; c < kColumnTiles; ++c) {
      const float total = warp_sum<1, 4>(totals[c]);
      if (lane_id() % 4 == 0) shared().squares[slice.row(c)][first] = total;
    }
  }
};

// The B fragments for a slice.
template <int Units>
struct InputFragments {
  uint4 x[Units][kColumnTiles][kGroups];
  // Two bits for each unit and column tile: whether the columns 2t and 2t + 1 are divided by kHugeFactor.
  u32 huge;

  // What a step or the input lacks is never loaded, and must be zero.
  INLINE void clear() {
    each_unit<Units>([&](int u, int c) {
#pragma unroll
      for (uint4& packet : x[u][c]) packet = {};
    });
  }

  // Waits for the units from `first` on, which `refill` may have `requested`.
  template <int Cols, bool Normed>
  INLINE void receive(const Launch& launch, const Activations<Cols, Normed>& input, int first,
                      bool requested = false) {
    const InputSlice<Units, Cols> slice{first};
    const uint4* own = materialize_global(input.packets + slice.first_packet(0));
    SpinLimit<kWaitActivations> spin{launch};
    if (kTagged && slice.rows >= 2 && first < min_of(slice.kUnits, kWarps)) {
      // Polling everything would crowd out the stores that it waits for. Watch one packet until it arrives.
      const uint4* packet = input.packets + packet_index(slice.rows - 1, first * 32);
      while ((message_of(load_relaxed(packet)) ^ input.phase) & kPhaseBit) spin.tick();
    }

    poll(
        spin, slice, input.phase, [&](int u, int c) { return own + packet_index(8 * c, u * kWarps * 32); },
        requested);
  }

  // Returns a function that requests one group of the u-th of those units, in place of a group that has been
  // used. What the input lacks becomes zero, as the rows that the step lacks already are.
  template <int Cols, bool Normed>
  INLINE auto refill(const Activations<Cols, Normed>& input, int first, int u) {
    const InputSlice<Units, Cols> slice{first};
    const uint4* packets = materialize_global(input.packets + slice.first_packet(u));
    const int rows_below = first < slice.kUnits ? slice.rows - slice.row(0) : 0;
    return [=](int group) {
#pragma unroll
      for (int c = 0; c < kColumnTiles; ++c) {
        if (!slice.has(u) || !slice.inside(u, group * 32))
          x[u][c][group] = {};
        else if (8 * c < rows_below)
          x[u][c][group] = load_relaxed(packets + packet_index(8 * c, group * 4));
      }
      if (group % 2) scheduling_fence();  // or ptxas leaves them all to the end
    };
  }

  // Loads until all is in that phase. `first_packet(u, c)` is this lane's in a unit's first group.
  template <class Slice, class FirstPacket>
  INLINE void poll(SpinLimit<kWaitActivations>& spin, const Slice& slice, u32 awaited,
                   FirstPacket first_packet, bool requested = false) {
    u32 stale;
    for (;; spin.tick(), requested = false) {
      if (!requested)
        each_unit<Units>([&](int u, int c) {
          if (!slice.live(u, c)) return;
          const uint4* packets = first_packet(u, c);
#pragma unroll
          for (int group = 0; group < kGroups; ++group)
            if (slice.inside(u, group * 32))
              x[u][c][group] = load_relaxed(packets + packet_index(0, group * 4));
        });
      stale = 0;
      each_unit<Units>([&](int u, int c) {
        const u32 phase = slice.live(u, c) ? awaited : 0;
#pragma unroll
        for (int group = 0; group < kGroups; ++group)
          stale |= xor_three(x[u][c][group].x, x[u][c][group].y, slice.inside(u, group * 32) ? phase : 0);
      });
      if (!kTagged || !__any_sync(kAllLanes, stale & kPhaseBit)) break;
      if constexpr (kPollPause) sleep_ns(kPollPause);
    }
    settle(stale);
  }

  // Takes one row, of which each lane makes one packet of each unit. It passes through the memory of this
  // warp's sums.
  template <class PacketOf>
  INLINE void spread(PacketOf packet_of) {
    constexpr int kRoom = min_of(Units, kPassTiles);
    uint4* scratch;
    u32 messages = 0;
#pragma unroll
    for (int first = 0; first < Units; first += kRoom) {
#pragma unroll 1
      for (int u = first; u < min_of(Units, first + kRoom); ++u) {
        const uint4 packet = packet_of(u);
        scratch = reinterpret_cast<uint4*>(&shared().warp[warp_id()]) + lane_id();
        scratch[(u - first) * 32] = packet, messages |= message_of(packet);
      }
      __syncwarp();  // before lanes 0 to 3, which hold the row, read them
#pragma unroll
      for (int i = first * kGroups; i < min_of(Units, first + kRoom) * kGroups; ++i)
        x[i / kGroups][0][i % kGroups] = lane_id() < 4 ? scratch[4 * i - first * 32] : uint4{};
      __syncwarp();  // and those reads before the next writes
    }
    settle(messages);
  }

  // `messages` is the OR of those in this lane's packets.
  INLINE void settle(u32 messages) {
    huge = 0;
    if (__builtin_expect(__any_sync(kAllLanes, messages & kHugeBit), 0))
      each_unit<Units>(
          [&](int u, int c) { huge |= own_columns(to_one_scale(x[u][c])) << 2 * (u * kColumnTiles + c); });
  }

 private:
  static INLINE u32 own_columns(HugeRows rows) {
    return rows.has(lane_id() % 4 * 2) | rows.has(lane_id() % 4 * 2 + 1) << 1;
  }
};

// A kind of input may overload this.
template <int Units, int Cols, bool Normed>
INLINE void receive(InputFragments<Units>& fragments, const Launch& launch,
                    const Activations<Cols, Normed>& input, int first) {
  fragments.clear(), fragments.receive(launch, input, first);
}

}  // namespace mk::gemm
