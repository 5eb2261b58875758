// The memory-model modifiers that loads, stores, atomics and mbarriers share.
#pragma once

#include "ptx/decoder.h"

struct Ordering {
  Order order;
  Scope scope;

  static Ordering take(Decoder& d, Order order, Scope scope) {
    if (d.take("volatile")) return {Order::Relaxed, Scope::System};
    if (int i = d.take_one({"weak", "nc", "relaxed", "acquire", "release", "acq_rel"}); i >= 0)
      order = Order(i);
    if (d.take("cluster")) return {order, Scope::Block};
    if (int i = d.take_one({"cta", "gpu", "sys"}); i >= 0) scope = Scope(i);
    return {order, scope};
  }

  void apply(Inst& inst) const { inst.order = order, inst.scope = scope; }
};

// The emulator has no caches, so hints about them change nothing.
inline void take_cache_hints(Decoder& d) {
  while (d.take_one({"ca",
                     "cg",
                     "cs",
                     "lu",
                     "cv",
                     "wb",
                     "wt",
                     "L1::evict_normal",
                     "L1::evict_unchanged",
                     "L1::evict_first",
                     "L1::evict_last",
                     "L1::no_allocate",
                     "L2::evict_normal",
                     "L2::evict_first",
                     "L2::evict_last",
                     "L2::evict_unchanged",
                     "L2::cache_hint",
                     "L2::64B",
                     "L2::128B",
                     "L2::256B"}) >= 0)
    continue;
}
