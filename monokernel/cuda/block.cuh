// What one block keeps in shared memory, and the shapes that follow from the configuration.
#pragma once
#include "rows.cuh"
#include "warp.cuh"

constexpr int kColumnGroups = kRows / 8;
constexpr int kQueryGroup = kHeads / kKvHeads;
constexpr int kHeadPairs = kHeadDim / 2;
constexpr int kQueryWidth = kHeads * kHeadDim, kKvWidth = kKvHeads * kHeadDim;
constexpr int kQkvWidth = kQueryWidth + 2 * kKvWidth;

enum MatrixRole { kQuery, kKey, kValue, kOutput, kGate, kUp, kDown, kRoles };

// The rows of one slot in a step: one row when decoding, several in a prefill.
struct Run {
  int first_row, rows;
  int old_splits;  // attention splits that lie wholly before these rows
  int spans;       // the spans that they make
  int old_end;     // their work items, summed over this run and those before it
};

// A warp's place among its attention items (splits.cuh).
struct Cursor {
  u32 owner;  // run * kKvHeads + KV head
  u32 fresh, old;
};

// Where an item finds its newest keys and values.
enum Source {
  kOld,       // they were cached by earlier steps
  kAppended,  // its block caches them first
  kStashed,   // it patches its one new position in from shared memory, which saves a trip to L2
};

// Attention over the positions from `start` to `end`. An item with no rows ends a warp's work.
struct alignas(16) Item {
  int start, end;
  u32 first_tile;
  Source source;
  int first_row, rows, position, slot;
  u32 kv_head, split;
  Cursor next;
};

struct Runs {
  int count;
  u32 span;
  Run run[kRows];
};

// Positions on the tape are byte counts since the launch began. They wrap, so compare them by signed
// difference.
struct Feed {
  u64 arrived[kDepth];   // an mbarrier for each feeder warp
  u32 landed;            // the tape is in the ring up to here
  u32 consumed[kWarps];  // each warp needs nothing before here
  u32 finished, held;
};

// Private to a warp until a block barrier.
union WarpScratch {
  float4 sums[kPassTiles][kColumnGroups][32];     // its share of each output tile
  alignas(16) half2 queries[8][kHeadPairs + 16];  // padded against bank conflicts
};

struct Working {
  union {
    WarpScratch warp[kWarps];
    Selection selection;
  };
  alignas(16) float squares[kRows][kWarps];  // each warp's share of a row's sum of squares
  Sampler sampler;
  u32 matrices[kLayers * kRoles + 1];
  Item items[kWarps][3];                      // the first two of the step, and any later one
  alignas(16) half2 stash[2][2][kHeadPairs];  // a new key and value; layers alternate
  Feed feed;
  Step step;
  Runs runs;
};

constexpr int kRingChunks = (kSharedBytes - sizeof(Working) - kLargestUnit) / kChunkBytes;
constexpr int kRingBytes = kRingChunks * kChunkBytes;
static_assert(kRingBytes >= kLargestUnit + 2 * kChunkBytes, "the weight ring is too small");

struct Shared : Working {
  // A unit that starts near the end runs on into a mirror of the ring's first bytes.
  alignas(16) u8 ring[kRingBytes + kLargestUnit];
};
static_assert(sizeof(Shared) <= kSharedBytes);

extern __shared__ __align__(128) u8 shared_bytes[];
INLINE Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }

INLINE void sync_block() { sync_threads<kThreads>(); }

// Output tiles are dealt to the blocks in turn. This block's i-th is tile i * kBlocks + block_id().
INLINE u32 own_tile(u32 i) { return i * kBlocks + block_id(); }
INLINE u32 own_tile_count(u32 tiles) { return (tiles + kBlocks - 1 - block_id()) / kBlocks; }
