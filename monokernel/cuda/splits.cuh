// How attention's work is cut up and dealt out.
//
// A context is cut into *splits* by position alone, so a row's sums never depend on its neighbours. The first
// kShortSplits are short, which spreads a small context over many warps. An *item* is one warp's work: some
// splits of one KV head, for as many rows of one slot as fill the eight columns of an mma with their queries.
//
// A run's *fresh* splits hold positions of this step. For each KV head they go to one block, which first
// writes the new keys and values, so a block barrier is all that orders them. The *old* splits are dealt to
// all warps, in *spans* of about equal length.
#pragma once
#include "kv.cuh"

constexpr int kItemRows = 8 / kQueryGroup;
constexpr int kWorkers = kWarps * kBlocks;
constexpr int kShortEnd = kShortSplits * kShortSplit;

INLINE int split_of(u32 position) {
  return position < kShortEnd ? position / kShortSplit : kShortSplits + (position - kShortEnd) / kLongSplit;
}
INLINE int split_start(int split) {
  return split < kShortSplits ? split * kShortSplit : kShortEnd + (split - kShortSplits) * kLongSplit;
}
INLINE int row_groups(int rows) { return u32(rows + kItemRows - 1) / kItemRows; }

// Finds the step's runs, and a span that gives each warp about one item. One warp calls it, after the rows
// are written.
INLINE void plan_runs(Step& step) {
  const int row = lane_id();
  const bool starts = row < step.rows && (row == 0 || step.slot[row] != step.slot[row - 1]);
  const u32 starters = __ballot_sync(kAllLanes, starts);
  const int rows = __ffs((starters | 1 << step.rows) >> row >> 1);
  const int old_splits = starts ? split_of(step.position[row]) : 0;
  const u32 old_positions = split_start(old_splits), readers = starts ? row_groups(rows) * kKvHeads : 0;

  // Each reader needs a warp for its fresh split, and may leave another half used.
  const u32 workers = max(kWorkers - 2 * int(lanes_sum(readers)), kWorkers / 2);
  const u32 tiles = lanes_sum(readers * (old_positions / kTile));
  const u32 span = max((tiles + workers - 1) / workers * kTile, kShortSplit);
  const int spans = (old_positions + span - 1) / span, old_end = running_sum(readers * spans);
  if (starts)
    shared().runs.run[__popc(starters & ((1u << row) - 1))] = {row, rows, old_splits, spans, old_end};
  if (row == 0) shared().runs.count = __popc(starters), shared().runs.span = span;
}

// Counted from the last block, since the last blocks have the fewest output tiles.
INLINE u32 attention_block() { return kBlocks - 1 - block_id(); }

// Whether this block has just one new position, in the first tile of its split.
INLINE bool block_stashes() {
  const Step& step = shared().step;
  if (!kPatchKv || shared().runs.count * kKvHeads > kBlocks ||
      attention_block() >= shared().runs.count * kKvHeads)
    return false;
  const Run& run = shared().runs.run[attention_block() / kKvHeads];
  return run.rows == 1 && step.position[run.first_row] - split_start(run.old_splits) < kTile;
}

// Writes the item that follows `cursor`: first the warp's share of its block's fresh splits, then its share
// of the old ones.
INLINE void plan_item(const Launch& launch, Cursor cursor, Item& item) {
  const Step& step = shared().step;
  Run run = {};
  u32 group = 0, kv_head = 0, split = 0, end_split = 0;
  bool fresh = false;
  while (!fresh && cursor.owner < shared().runs.count * kKvHeads) {
    run = shared().runs.run[cursor.owner / kKvHeads];
    const u32 straddles = split_of(step.position[run.first_row + run.rows - 1]) - run.old_splits;  // 0 or 1
    const u32 items = row_groups(run.rows) << straddles;
    fresh = cursor.fresh < items;
    group = cursor.fresh >> straddles, kv_head = cursor.owner % kKvHeads,
    split = run.old_splits + (cursor.fresh & straddles), end_split = split + 1;
    if (fresh)
      cursor.fresh += kWarps;
    else
      cursor.fresh -= items, cursor.owner += kBlocks;
  }
  bool found = fresh;
  if (!fresh) {
    const u32 index = count_lanes(lane_id() < shared().runs.count &&
                                  shared().runs.run[lane_id() % kRows].old_end <= cursor.old);
    if ((found = index < shared().runs.count)) {
      run = shared().runs.run[index];
      const u32 within = cursor.old - (index ? shared().runs.run[index - 1].old_end : 0),
                rest = within / kKvHeads;
      const u32 from = rest % run.spans * shared().runs.span;
      group = rest / run.spans, kv_head = within % kKvHeads;
      split = split_of(from), end_split = min(split_of(from + shared().runs.span), run.old_splits);
      cursor.old += kWarps * kBlocks;
    }
  }

  __syncwarp();  // the item that this replaces has been read
  if (lane_id() == 0) {
    item.rows = item.start = item.end = 0;
    if (found) {
      const int first_row = run.first_row + group * kItemRows,
                rows = min(kItemRows, run.first_row + run.rows - first_row);
      const int position = step.position[first_row], slot = step.slot[first_row];
      const int start = split_start(split), end = min(split_start(end_split), position + rows);
      item = {start,
              end,
              kv_tile_index(launch, slot, kv_head, start),
              !fresh            ? kOld
              : block_stashes() ? kStashed
                                : kAppended,
              first_row,
              rows,
              position,
              slot,
              kv_head,
              split};
    }
    item.next = cursor;
  }
  __syncwarp();  // before the other lanes read it
}

// Every layer of a step has the same items, so each warp works out its first two just once.
INLINE void plan_attention(const Launch& launch) {
  if (uniform_warp_id() == 0) plan_runs(shared().step);
  sync_block();
  const u32 warp = uniform_warp_id();
  // The old items start at the first warp that has no fresh one when every run is a single row.
  Cursor cursor = {
      attention_block(), warp,
      (warp * kBlocks + attention_block() + kWorkers - shared().runs.count * kKvHeads % kWorkers) % kWorkers};
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    plan_item(launch, cursor, shared().items[warp][i]);
    cursor = shared().items[warp][i].next;
  }
}
