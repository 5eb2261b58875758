// The weight feed. A block's weights for a whole step lie in one run of memory, its *tape*, in the order of
// use.
//
// Feeder warps copy the tape into a ring in shared memory. They know nothing of stages, layers or steps, so
// weights keep arriving while the computing warps wait on each other. Only kDepth chunks are in flight,
// because whatever is queued in the memory system delays the activations that the next stage is waiting for.
#pragma once
#include "sync.cuh"

constexpr int kFeederWarps = kBulkFeed ? 1 : kDepth;

// The computing warps' place on the tape. Each warp has its own copy.
struct Tape {
  u32 position = 0;
  u32 offset = 0;  // of `position` in the ring
  u32 landed = 0;  // as last seen

  // Waits for the `bytes` that start `ahead` of here. The warp is done with everything before them.
  INLINE const u8* wait(const Launch& launch, u32 ahead, u32 bytes) {
    const u32 end = position + ahead + bytes;
    if (lags(end)) {
      landed = load_acquire_shared(&shared().feed.landed);
      if (lags(end)) {
        release(ahead);
        for (Patience<kWaitWeights> patience{launch}; lags(end); patience.spend())
          landed = load_acquire_shared(&shared().feed.landed);
      }
    }
    return shared().ring + wrapped(offset + ahead);
  }

  INLINE void advance(u32 bytes) {
    position += bytes;
    offset = wrapped(offset + bytes);
  }

  // Lets the feeder overwrite what lies before `ahead` of here.
  INLINE void release(u32 ahead = 0) const {
    __syncwarp();  // the other lanes' reads come before the release
    if (lane_id() == 0) store_release_shared(&shared().feed.consumed[warp_id()], position + ahead);
  }

  // The next step's tape starts on a chunk boundary.
  INLINE void end_step() {
    advance(-position % kChunkBytes);
    release();
  }

 private:
  INLINE bool lags(u32 end) const { return __any_sync(kAllLanes, int(landed - end) < 0); }
  static INLINE u32 wrapped(u32 at) {
    if constexpr (kWarps * kLargestUnit > kRingBytes) return at % kRingBytes;
    return min(at, at - kRingBytes);
  }
};

// The feeders' walk over the tape, a chunk at a time, for all the steps of the launch.
struct Chunks {
  const u8* tape;
  u32 per_step, left;
  u32 in_step = 0, position = 0, offset = 0;

  INLINE explicit Chunks(const Launch& launch) {
    const TapeSpan span = launch.spans[block_id()];
    tape = launch.tape + span.start;
    per_step = ((launch.head ? span.bytes : span.layer_bytes) + kChunkBytes - 1) / kChunkBytes;
    left = per_step * launch.steps;
  }
  INLINE const u8* source() const { return tape + u64(in_step) * kChunkBytes; }
  INLINE u32 mirrored_bytes() const {
    return offset < kLargestUnit ? min(kLargestUnit - offset, kChunkBytes) : 0;
  }
  INLINE void next() {
    --left;
    in_step = in_step + 1 == per_step ? 0 : in_step + 1;
    position += kChunkBytes;
    offset = offset + kChunkBytes == kRingBytes ? 0 : offset + kChunkBytes;
  }

  // Bytes that may be written from `position` on. The whole warp calls it.
  INLINE int room() const {
    const u32 consumed = load_acquire_shared(&shared().feed.consumed[lane_id() % kWarps]);
    __syncwarp();  // each lane's acquire comes before every lane's writes
    return kRingBytes - lanes_max<1, kWarps>(int(position - consumed));
  }
};

INLINE bool feed_is_finished() { return __any_sync(kAllLanes, load_acquire_shared(&shared().feed.finished)); }

// sm_90 and later: one warp keeps kDepth bulk copies in flight, and sees each one land before it leaves.
INLINE void feed_in_bulk(const Launch& launch) {
  Feed& feed = shared().feed;
  if (lane_id() == 0) {
    for (int i = 0; i < kDepth; ++i) mbarrier_init(&feed.arrived[i], 1);
    fence_async_proxy();  // the copies must see initialised barriers
  }
  const u64 policy = evict_first_policy();
  Chunks chunks(launch);
  u32 issued = 0, landed = 0;
  int room = kRingBytes;
  for (Patience<kWaitRing> patience{launch};; patience.spend()) {
    if (room < kChunkBytes && (room = chunks.room()) >= kChunkBytes)
      fence_async_proxy();  // reads of the old chunk come before the copy that replaces it
    for (; chunks.left && room >= kChunkBytes && issued - landed < kDepth; chunks.next()) {
      if (lane_id() == 0) {
        u64* arrived = &feed.arrived[issued % kDepth];
        const u32 mirrored = chunks.mirrored_bytes();
        mbarrier_expect(arrived, kChunkBytes + mirrored);
        bulk_copy(shared().ring + chunks.offset, chunks.source(), kChunkBytes, arrived, policy);
        if (mirrored)
          bulk_copy(shared().ring + kRingBytes + chunks.offset, chunks.source(), mirrored, arrived, policy);
      }
      ++issued;
      room -= kChunkBytes;
    }
    if (landed == issued) {
      if (!chunks.left || feed_is_finished()) return;
      sleep_ns(32);
    } else if (__any_sync(kAllLanes, lane_id() == 0 && mbarrier_try_wait(&feed.arrived[landed % kDepth],
                                                                         landed / kDepth % 2))) {
      ++landed;
      if (lane_id() == 0) store_release_shared(&feed.landed, landed * kChunkBytes);
      patience.polls = 0;
    }
  }
}

// Any card: kDepth warps take the chunks in turn, each holding one in registers until the ring has room for
// it.
INLINE void feed_through_registers(const Launch& launch) {
  constexpr int kLoads = kChunkBytes / 512;
  Feed& feed = shared().feed;
  Chunks chunks(launch);
  for (int turn = uniform_warp_id() - kWarps; chunks.left; chunks.next(), --turn) {
    if (turn) continue;
    turn = kDepth;
    uint4 held[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) held[i] = load_streaming(chunks.source() + i * 512 + lane_id() * 16);
    for (Patience<kWaitRing> patience{launch}; chunks.room() < kChunkBytes; patience.spend()) {
      if (feed_is_finished()) return;
      sleep_ns(32);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const u32 at = chunks.offset + i * 512 + lane_id() * 16;
      *reinterpret_cast<uint4*>(shared().ring + at) = held[i];
      if (at < kLargestUnit) *reinterpret_cast<uint4*>(shared().ring + kRingBytes + at) = held[i];
    }
    // Chunks land in order.
    for (Patience<kWaitRing> patience{launch};
         __any_sync(kAllLanes, load_acquire_shared(&feed.landed) != chunks.position); patience.spend())
      if (feed_is_finished()) return;
    __syncwarp();  // the other lanes' writes come before the release
    if (lane_id() == 0) store_release_shared(&feed.landed, chunks.position + kChunkBytes);
  }
}

INLINE void feed_weights(const Launch& launch) {
  if constexpr (kBulkFeed)
    feed_in_bulk(launch);
  else
    feed_through_registers(launch);
}
