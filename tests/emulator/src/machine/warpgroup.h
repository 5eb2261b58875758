// What a warp and its warpgroup remember of their wgmma instructions.
#pragma once

#include <deque>

#include "ptx/program.h"

struct Block;

constexpr u32 kWarpgroup = 4;  // warps

// A wgmma that has been issued and not waited for.
struct Product {
  struct Row {  // of a core matrix, as it was at the issue
    u32 address;
    u16 halves[8];
  };
  const Inst* inst;
  u32 columns;
  u32 group;
  bool accumulates;
  std::vector<Row> rows;  // B's, then A's if that is in shared memory
};

struct WatchedRegister {
  struct Use {
    u32 fences = 0;  // that came before it
    const Inst* inst = nullptr;
  };
  u64 value = 0;       // equal in copies of each other
  u32 product = 0;     // the latest that took it, counting from 1
  u32 columns = 0;     // of that product, if the register's last use was as its accumulator
  bool named = false;  // by that product, rather than a copy of what it named
  Use written, used;
};

struct ProductQueue {
  std::vector<Product> in_flight;  // oldest first
  u32 finished = 0, groups = 0, fences = 0;
  u64 instructions = 0, values = 0;
  std::vector<WatchedRegister> registers;

  u32 issued() const { return finished + in_flight.size(); }
};

struct Warpgroup {
  struct Note {
    const Inst* inst;
    u64 a, b;  // descriptors
    u32 thread;
    u32 warps = 0;
  };
  std::deque<Note> ahead;  // instructions that only some of its warps have executed
  u64 retired = 0;
};

[[noreturn]] void misuse_wgmma(const Warp& warp, const Inst& inst, const std::string& what);
void check_warpgroups_at_exit(const Block& block);
void check_register_pool_at_exit(const Block& block);
