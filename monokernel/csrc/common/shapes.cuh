// The sizes that follow from the configuration.
#pragma once
#include "common/tile.cuh"
#include "common/types.cuh"
#include "config.cuh"

namespace mk {

constexpr int kThreads = kWarps * 32;  // the consumers; the producer warps come after them

// A step's rows are the columns of the mmas, in tiles of eight.
constexpr int kColumnTiles = kRows / 8;
constexpr int kVocabTiles = ceil_div(kVocab, kTile);

constexpr int kQueryGroup = kHeads / kKvHeads;
constexpr int kHeadPairs = kHeadDim / 2;
constexpr int kQueryWidth = kHeads * kHeadDim, kKvWidth = kKvHeads * kHeadDim;
constexpr int kQkvWidth = kQueryWidth + 2 * kKvWidth;

// The experts' gate and up tiles are dealt to as many blocks as even one row has tiles for.
constexpr int kFfnTiles = kFfn / kTile, kExpertBlocks = min_of(kBlocks, kChosen* kFfnTiles);

// Attention takes a step's rows in *batches*, as many at once as shared memory holds the queries of.
constexpr int kHeadMmas = kHeadDim / 16, kSplitTiles = kSplit / kTile, kSplitPages = kSplit / kPageSize;
constexpr int kQueryTiles = min_of(ceil_div(kRows * kQueryGroup, 16), kSharedBytes > 64 * 1024 ? 4 : 2);
constexpr int kBatchRows = min_of(kRows, 16 * kQueryTiles / kQueryGroup),
              kBatches = ceil_div(kRows, kBatchRows);

}  // namespace mk
