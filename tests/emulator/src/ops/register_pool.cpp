// setmaxnreg: warpgroups pass registers through a pool of their block's.
//
// Registers here are virtual, so a request never waits. One that would wait for ever on a card shows when its
// block exits, as a total that the block was not launched with.
#include "ops/lanewise.h"

namespace {

u32 registers_of(const Warp& warp) {
  return warp.last_resize ? warp.last_resize->mode : round_up(warp.launch->kernel->resources.registers, 8);
}

[[noreturn]] void misuse(const Warp& warp, const Inst& inst, const std::string& what) {
  warp.fault(inst, 0, CUDA_ERROR_LAUNCH_FAILED, "setmaxnreg misuse", what);
}

template <bool Raises>
void resize(Warp& warp, const Inst& inst, Mask) {
  if (u32 had = registers_of(warp); Raises ? inst.mode < had : inst.mode > had)
    misuse(
        warp, inst,
        format("a warp with %u registers cannot %s them to %u", had, Raises ? "raise" : "lower", inst.mode));
  warp.last_resize = &inst;
}

}  // namespace

void check_register_pool_at_exit(const Block& block) {
  int spare = 0;
  const Warp* borrower = nullptr;
  for (const Warp& warp : block.warps) {
    const Warp& first = block.warps[warp.index / 4 * 4];
    if (const Warp& odd = warp.last_resize ? warp : first;
        odd.last_resize && (warp.last_resize != first.last_resize || first.index + 4 > block.warps.size()))
      misuse(odd, *odd.last_resize, "not all four warps of a warpgroup executed it");
    int lent = round_up(warp.launch->kernel->resources.registers, 8) - registers_of(warp);
    spare += lent;
    if (lent < 0) borrower = &warp;
  }
  if (spare < 0)
    misuse(*borrower, *borrower->last_resize, "the block never has that many registers to spare");
}

bool decode_register_pool(Decoder& d) {
  if (d.opcode != "setmaxnreg") return false;
  if (!d.syntax().target_only) d.refuse("setmaxnreg needs a target such as sm_90a");
  bool raises = d.take("inc");
  if (!raises) d.need_one({"dec"});
  d.need_one({"sync"}), d.need_one({"aligned"}), d.need_one({"u32"});
  Inst& inst = d.emit(raises ? resize<true> : resize<false>, {}, {});
  inst.flow = Flow::Collective;
  inst.mode = d.arg(0).value;
  return true;
}
