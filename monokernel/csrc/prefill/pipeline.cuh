// Copies a tile's input through a ring of slots in shared memory, in the order of the mainloop's units. A
// slot has a whole record's packets, or some of them on a card with little shared memory, and the record's
// means.
//
// From sm_80 on the copies are asynchronous. On sm_75 the next slot's contents wait in registers.
#pragma once
#include "common/ptx.cuh"
#include "common/shapes.cuh"
#include "common/tile.cuh"
#include "common/types.cuh"
#include "config.cuh"
#include "prefill/block.cuh"
#include "prefill/input.cuh"
#include "prefill/tiling.cuh"

namespace mk::prefill {

constexpr bool kAsync = __CUDA_ARCH__ >= 800;
constexpr int kGroupBytes = sizeof(Record::packets) / kGroups, kMeansBytes = sizeof(Record::means);
constexpr int kSlotBytes = kSlotGroups * kGroupBytes + kMeansBytes, kRingBytes = kSlots * kSlotBytes;
static_assert(kGroupBytes == 16 * kThreads && (kSlotGroups == kGroups || !kWgmma));

// The first block to need a unit of weights asks L2 for it, as far ahead as its input is copied. That suits
// the cards with whole records in their slots. The others take so long over a unit that their registers hide
// the wait.
INLINE void prefetch_unit(const Launch& launch, Projection p, const Tile& tile, const WarpTile& own,
                          UnitOrder at) {
  if (kSlotGroups == kGroups && (p.is_grouped() || tile.row_tile == launch.first_row_tile) && own.active &&
      at.unit + (p.last_groups() < kGroups) < at.units)
    own.prefetch(launch, at.unit);
}

struct InputPipeline {
  const Launch& launch;
  const Projection p;
  const Tile& tile;
  const WarpTile& own;
  const Record* records = &Input(launch, p).record(tile.row_tile, 0);
  UnitOrder ahead = {};  // the unit to request next
  u32 slot = 0;          // the offset of the one in use
  uint4 held[kAsync ? 1 : kSlotGroups + 1] = {};

  // Every warp must be done with the ring.
  INLINE void begin() {
    ahead = p.order(), slot = (kSlots - 1) * kSlotBytes;
    static_for<kSlots - 1>([&](auto i) { request<i * kSlotGroups % kGroups>(i * kSlotBytes); });
  }

  // Waits for the slot that begins with this group of a unit, and has the one before it refilled.
  template <int Group>
  INLINE void advance() {
    const u32 last = slot;
    slot = slot == (kSlots - 1) * kSlotBytes ? 0 : slot + kSlotBytes;
    if constexpr (kAsync)
      wait_for_copies<kSlots - 2>();
    else
      each_piece<Group>([&](int i, u32 own, int more) {
        (reinterpret_cast<uint4*>(shared_bytes + slot) + own)[more] = held[i];
      });
    if constexpr (kWgmma) publish_to_products();
    sync_loops();  // every thread's pieces have landed, and the last slot has been read
    request<(Group + (kSlots - 1) * kSlotGroups) % kGroups>(last);
  }

  // Addresses in shared memory.
  INLINE u32 packets(int group) const {
    return shared_address(shared_bytes) + slot + group % kSlotGroups * kGroupBytes;
  }
  INLINE u32 means() const { return packets(0) + kSlotGroups * kGroupBytes; }

 private:
  // Calls `use` with the number, and the place in a slot as a sum of two counts of 16 bytes, of each of this
  // thread's pieces. A warp's are adjacent, so that one address reaches them all. The means follow a record's
  // last group.
  template <int Group, class Use>
  INLINE void each_piece(Use use) const {
    const u32 thread = thread_id(), first = thread / 32 * 32 * kSlotGroups + thread % 32;
#pragma unroll
    for (int i = 0; i < kSlotGroups; ++i) use(i, first, 32 * i);
    if (kUsesMeans && Group + kSlotGroups == kGroups && thread < kMeansBytes / 16)
      use(kSlotGroups, thread, kSlotGroups * kThreads);
  }

  template <int Group>
  INLINE void request(u32 into) {
    if (!ahead.ended()) {
      const uint4* source = reinterpret_cast<const uint4*>(records[ahead.unit].packets[Group]);
      each_piece<Group>([&](int i, u32 own, int more) {
        if constexpr (kAsync)
          copy_async(shared_address(shared_bytes) + into + 16 * own + 16 * more, source + own + more);
        else
          held[i] = load_now(source + own + more);
      });
      prefetch_unit(launch, p, tile, own, ahead);
    }
    if constexpr (kAsync) commit_copies();
    if constexpr (Group + kSlotGroups == kGroups) ahead = ahead.next();
  }
};

}  // namespace mk::prefill
