// How attention's work is cut up and dealt out.
//
// A context is cut into *splits* by position alone, so a row's sums never depend on its neighbours. The first
// kShortSplits are short, which spreads a small context over many warps. An *item* is one warp's work: one
// split of one KV head, for as many rows of one slot as fill the eight columns of an mma with their queries.
//
// A run's *fresh* splits hold positions of this step. For each KV head they go to one block, which first
// writes the new keys and values, so a block barrier is all that orders them. The *old* splits are dealt to
// all warps.
#pragma once
#include "block.cuh"

constexpr int kItemRows = 8 / kQueryGroup;
constexpr int kShortEnd = kShortSplits * kShortSplit;

INLINE int split_of(u32 position) {
  return position < kShortEnd ? position / kShortSplit : kShortSplits + (position - kShortEnd) / kLongSplit;
}
INLINE int split_start(int split) {
  return split < kShortSplits ? split * kShortSplit : kShortEnd + (split - kShortSplits) * kLongSplit;
}
INLINE int row_groups(int rows) { return u32(rows + kItemRows - 1) / kItemRows; }

// Finds the step's runs. One warp calls it, after the rows are written.
INLINE void plan_runs(Step& step) {
  const int row = lane_id();
  const bool starts = row < step.rows && (row == 0 || step.slot[row] != step.slot[row - 1]);
  const u32 starters = __ballot_sync(kAllLanes, starts);
  const int rows = __ffs((starters | 1 << step.rows) >> row >> 1);
  const int old_splits = starts ? split_of(step.position[row]) : 0;
  const int old_end = running_sum(row_groups(rows) * old_splits * kKvHeads);
  if (starts) step.run[__popc(starters & ((1u << row) - 1))] = {row, rows, old_splits, old_end};
  if (row == 0) step.runs = __popc(starters);
}

struct Item {
  int first_row, rows, kv_head, split;
  bool fresh;
};

// Counted from the last block, since the last blocks have the fewest output tiles.
INLINE int attention_block() { return kBlocks - 1 - block_id(); }

// This warp's items: its share of the block's fresh splits, then its share of the old ones.
struct Items {
  u32 owner = attention_block();  // run * kKvHeads + KV head
  u32 fresh = uniform_warp_id();
  u32 old;

  // The old items start at the first warp that has no fresh one when every run is a single row.
  INLINE Items() {
    constexpr u32 kWorkers = kWarps * kBlocks;
    old = (uniform_warp_id() * kBlocks + attention_block() + kWorkers -
           shared().step.runs * kKvHeads % kWorkers) %
          kWorkers;
  }

  INLINE bool next(Item& item) {
    const Step& step = shared().step;
    for (; owner < step.runs * kKvHeads; owner += kBlocks) {
      const Run run = step.run[owner / kKvHeads];
      const u32 splits =
          split_of(step.position[run.first_row + run.rows - 1]) - run.old_splits + 1;  // one or two
      if (fresh < row_groups(run.rows) * splits) {
        item =
            of(run, fresh >> (splits - 1), owner % kKvHeads, run.old_splits + (fresh & (splits - 1)), true);
        fresh += kWarps;
        return true;
      }
      fresh -= row_groups(run.rows) * splits;
    }
    const int index = count_lanes(lane_id() < step.runs && step.run[lane_id() % kRows].old_end <= old);
    if (index == step.runs) return false;
    const Run run = step.run[index];
    const u32 within = old - (index ? step.run[index - 1].old_end : 0), rest = within / kKvHeads;
    const u32 group = run.rows <= kItemRows ? 0 : rest / run.old_splits;
    item = of(run, group, within % kKvHeads, rest - group * run.old_splits, false);
    old += kWarps * kBlocks;
    return true;
  }

 private:
  static INLINE Item of(const Run& run, int group, int kv_head, int split, bool fresh) {
    return {run.first_row + group * kItemRows, min(kItemRows, run.rows - group * kItemRows), kv_head, split,
            fresh};
  }
};
