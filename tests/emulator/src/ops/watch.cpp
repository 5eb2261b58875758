// The rules for wgmma's registers: a wgmma.fence between any other use and the wgmma, and no other use from
// then until its wait. Only the instructions that name such a register are wrapped in these checks.
//
// The compiler copies registers wherever it likes, and ptxas removes the copies. So a mov is no use of its
// source: the destination stands for the same value, with the same history.
#include <numeric>

#include "ops/lanewise.h"

namespace {

bool in_flight(const Warp& warp, const WatchedRegister& r) { return r.product > warp.products.finished; }

[[noreturn]] void report(const Warp& warp, const Inst& inst, const char* what, const Inst* earlier) {
  std::string place =
      earlier ? "\n  " + warp.launch->describe(warp.block->index, warp.thread(0), *earlier) : "";
  misuse_wgmma(warp, inst, what + place);
}

void require_waited(const Warp& warp, const Inst& inst, const WatchedRegister& r, bool writes) {
  if (!in_flight(warp, r) || !(writes ? r.named : r.columns)) return;
  const ProductQueue& queue = warp.products;
  report(warp, inst,
         !r.columns ? "a register of A is written before the wait for its wgmma"
         : writes   ? "an accumulator is written before the wait for its wgmma"
                    : "an accumulator is read before the wait for its wgmma",
         queue.in_flight[r.product - queue.finished - 1].inst);
}

void require_fenced(const Warp& warp, const Inst& inst, WatchedRegister::Use use) {
  if (use.fences < warp.products.fences) return;
  report(warp, inst,
         use.inst ? "no wgmma.fence lies between a use of a register and the wgmma that takes it"
                  : "no wgmma.fence comes before the first wgmma",
         use.inst);
}

void copy(Warp& warp, const Inst& inst, const Watch& watch) {
  auto& registers = warp.products.registers;
  WatchedRegister& to = registers[watch.writes[0]];
  WatchedRegister from = watch.reads.empty() ? WatchedRegister{.value = ~u64(inst.op[1].plane)}  // a literal
                                             : registers[watch.reads[0]];
  if (to.value == from.value && in_flight(warp, to)) {
    to.product = std::max(to.product, from.product);
    return;
  }
  require_waited(warp, inst, to, true);
  to = from;
  to.named = false;
  to.used = to.written;
}

void run_watched(Warp& warp, const Inst& inst, Mask lanes) {
  const Kernel& kernel = *warp.launch->kernel;
  const Watch& watch = kernel.watches[inst.watch];
  ProductQueue& queue = warp.products;
  queue.registers.resize(kernel.watched_registers);
  WatchedRegister::Use now{queue.fences, &inst};
  if (inst.role == Role::Copy) {
    copy(warp, inst, watch);
  } else if (inst.role == Role::Issue) {
    for (u32 index : watch.reads) {
      WatchedRegister& r = queue.registers[index];
      require_waited(warp, inst, r, false), require_fenced(warp, inst, r.written);
      r.product = queue.issued() + 1, r.columns = 0, r.named = true;
    }
  } else if (inst.role == Role::Accumulate) {
    u32 columns = queue.in_flight.back().columns;
    for (u32 index : watch.writes) {
      WatchedRegister& r = queue.registers[index];
      if (!r.columns) require_waited(warp, inst, r, true);
      if (r.columns != columns) require_fenced(warp, inst, r.used);  // those of one shape are in order
      r = {in_flight(warp, r) ? r.value : ++queue.values, queue.issued(), columns, true, now, now};
    }
  } else {
    for (u32 index : watch.reads) {
      WatchedRegister& r = queue.registers[index];
      require_waited(warp, inst, r, false);
      r.used = now, r.columns = 0;
    }
    for (u32 index : watch.writes) {
      require_waited(warp, inst, queue.registers[index], true);
      queue.registers[index] = {.value = ++queue.values, .written = now, .used = now};
    }
  }
  watch.run(warp, inst, lanes);
}

// The operands whose use is checked. Those of an issue are its registers of A.
std::pair<size_t, size_t> checked_operands(const Inst& inst) {
  if (inst.role == Role::Issue) return {inst.results, inst.results + 4};
  return {0, inst.role == Role::Accumulate ? inst.results : inst.op.size()};
}

}  // namespace

void watch_registers(Kernel& kernel, size_t count) {
  if (!std::ranges::count(kernel.code, Role::Issue, &Inst::role)) return;
  // Registers that are joined by copies form a family, which is watched if a wgmma names any of them.
  std::vector<u32> parent(count);
  std::iota(parent.begin(), parent.end(), 0);
  auto family = [&](u32 r) {
    while (parent[r] != r) r = parent[r] = parent[parent[r]];
    return r;
  };
  auto each_register = [](const Inst& inst, auto visit) {
    for (auto [i, end] = checked_operands(inst); i < end; ++i)
      if (inst.op[i].bank == Operand::Registers) visit(inst.op[i].plane, i < inst.results);
  };
  for (const Inst& inst : kernel.code)
    if (inst.role == Role::Copy)
      each_register(inst, [&](u32 r, bool) { parent[family(r)] = family(inst.op[0].plane); });
  std::vector<bool> watched(count);
  for (const Inst& inst : kernel.code)
    if (inst.role >= Role::Issue) each_register(inst, [&](u32 r, bool) { watched[family(r)] = true; });

  std::unordered_map<u32, u32> numbers;
  for (Inst& inst : kernel.code) {
    Watch watch{inst.run};
    each_register(inst, [&](u32 r, bool writes) {
      if (watched[family(r)])
        (writes ? watch.writes : watch.reads).push_back(numbers.try_emplace(r, numbers.size()).first->second);
    });
    // Collectives that meet anywhere know each other by their handlers.
    if (!inst.run || inst.anywhere || (watch.reads.empty() && watch.writes.empty())) continue;
    inst.run = run_watched;
    inst.watch = kernel.watches.size();
    kernel.watches.push_back(std::move(watch));
  }
  kernel.watched_registers = numbers.size();
}
