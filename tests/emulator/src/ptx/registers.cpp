// Linear-scan register allocation. A large kernel names tens of thousands of registers, and every one of
// thousands of warps would otherwise hold them all.
#include <queue>

#include "ptx/program.h"

namespace {

struct Lifetime {
  u32 first = ~0u, last = 0;
  std::vector<u32> read_on_entry;  // basic blocks that read the register before writing it
  std::vector<u32> written_in;

  void cover(u32 pc) { first = std::min(first, pc), last = std::max(last, pc); }
};

struct BasicBlock {
  u32 first, last;
  std::vector<u32> predecessors;
};

std::vector<BasicBlock> basic_blocks(const Kernel& kernel) {
  const auto& code = kernel.code;
  std::vector<bool> starts(code.size() + 1);
  starts[0] = true;
  for (u32 pc = 0; pc < code.size(); ++pc) {
    for (u32 target : jump_targets(kernel, code[pc])) starts[target] = true;
    if (code[pc].flow >= Flow::Branch) starts[pc + 1] = true;
  }
  std::vector<BasicBlock> blocks;
  std::vector<u32> block_of(code.size());
  for (u32 pc = 0; pc < code.size(); ++pc) {
    if (starts[pc]) blocks.push_back({pc});
    blocks.back().last = pc;
    block_of[pc] = blocks.size() - 1;
  }
  for (u32 b = 0; b < blocks.size(); ++b) {
    const Inst& end = code[blocks[b].last];
    for (u32 target : jump_targets(kernel, end)) blocks[block_of[target]].predecessors.push_back(b);
    if ((end.flow < Flow::Branch || end.guarded) && b + 1 < blocks.size())
      blocks[b + 1].predecessors.push_back(b);
  }
  return blocks;
}

std::vector<Lifetime> lifetimes(const Kernel& kernel, size_t count) {
  std::vector<BasicBlock> blocks = basic_blocks(kernel);
  std::vector<Lifetime> lives(count);
  for (u32 b = 0; b < blocks.size(); ++b) {
    for (u32 pc = blocks[b].first; pc <= blocks[b].last; ++pc) {
      const Inst& inst = kernel.code[pc];
      auto touch = [&](Operand operand, bool reads) {
        if (operand.bank != Operand::Registers) return;
        Lifetime& life = lives[operand.plane];
        life.cover(pc);
        if (!life.written_in.empty() && life.written_in.back() == b) return;
        if (reads)
          life.read_on_entry.push_back(b);
        else if (!inst.guarded)
          life.written_in.push_back(b);  // a guarded write may keep the old value
      };
      touch(inst.guard, true);
      for (size_t i = inst.op.size(); i-- > 0;) touch(inst.op[i], i >= inst.results);
    }
  }
  // Walk back from each read to the writes that reach it.
  std::vector<u32> visited(blocks.size(), ~0u), writes(blocks.size(), ~0u);
  for (u32 r = 0; r < count; ++r) {
    Lifetime& life = lives[r];
    for (u32 b : life.written_in) writes[b] = r;
    for (auto& work = life.read_on_entry; !work.empty();) {
      u32 b = work.back();
      work.pop_back();
      if (std::exchange(visited[b], r) == r) continue;
      life.cover(blocks[b].first);
      for (u32 before : blocks[b].predecessors) {
        life.cover(blocks[before].last);
        if (writes[before] != r) work.push_back(before);
      }
    }
  }
  return lives;
}

}  // namespace

void allocate_registers(Kernel& kernel, const std::vector<u8>& widths) {
  std::vector<Lifetime> lives = lifetimes(kernel, widths.size());
  std::vector<u32> by_start, plane(widths.size()), spare[3];
  for (u32 r = 0; r < lives.size(); ++r)
    if (lives[r].first <= lives[r].last) by_start.push_back(r);
  std::ranges::stable_sort(by_start, {}, [&](u32 r) { return lives[r].first; });

  using Ending = std::pair<u32, u32>;
  std::priority_queue<Ending, std::vector<Ending>, std::greater<>> live;
  for (u32 r : by_start) {
    for (; !live.empty() && live.top().first < lives[r].first; live.pop())
      spare[widths[live.top().second]].push_back(plane[live.top().second]);
    auto& pool = spare[widths[r]];
    if (pool.empty()) pool.push_back(std::exchange(kernel.planes, kernel.planes + widths[r]));
    plane[r] = pool.back();
    pool.pop_back();
    live.emplace(lives[r].last, r);
  }
  ++kernel.planes;  // so that the high plane of any register may be read

  for (Inst& inst : kernel.code) {
    if (inst.guarded) inst.guard.plane = plane[inst.guard.plane];
    for (Operand& operand : inst.op)
      if (operand.bank == Operand::Registers) operand.plane = plane[operand.plane];
  }
}
