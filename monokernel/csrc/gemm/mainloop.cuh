// The mainloop of a projection: the order in which a block's warps consume its weights. jit/tape.py lays them
// out in this order.
#pragma once
#include "common/ptx.cuh"
#include "common/shapes.cuh"
#include "common/shared.cuh"
#include "common/tile.cuh"
#include "common/trace.cuh"
#include "common/types.cuh"
#include "config.cuh"
#include "gemm/gguf.cuh"
#include "gemm/input.cuh"
#include "gemm/multiply.cuh"
#include "gemm/pipeline.cuh"
#include "gemm/tiling.cuh"
#include "gemm/unit.cuh"

namespace mk::gemm {

// A warp's part in one round of a pass: for each accumulator, a unit of `Groups` groups. The first `Early` of
// them are decoded beforehand. `entry_of(acc)` is the table entry of an accumulator's matrix.
template <class T, int Groups, int Early, class EntryOf>
struct Round {
  const Launch& launch;
  TapeReader& tape;
  EntryOf entry_of;
  u32 warp;
  int round;

  // The unit of an accumulator that this block lacks stays zero.
  INLINE void decode_early(DecodedUnit* units, u32 accumulators) const {
    static_for<Early>([&](auto acc) {
      if (acc > 0 && acc >= accumulators) return;
      with_type_of(acc, [&](auto g) {
        if (has_unit()) units[acc].decode(decoder(g, 0));
        tape.advance(span(g));
      });
    });
  }

  // With T::kLone.
  template <class Spent>
  INLINE void run(const UnitInput& input, Accumulator& lone, const DecodedUnit* early, Spent spent) const {
    if constexpr (Early > 0)
      multiply_on<Groups>(lone, input, early[0], spent);
    else
      with_unit(0, [&](auto unit) { multiply_on<Groups>(lone, input, unit, spent); });
  }

  INLINE void run(const UnitInput& input, float4* totals, u32 accumulators, const DecodedUnit* early) const {
    constexpr u32 kStride = T::kPaired ? 2 : T::kMatrices, kBegin = Early ? max_of(Early, kStride) : 0;
    const auto has_next = [&](u32 acc) { return T::kMatrices == 2 || acc + 1 < accumulators; };
    const auto product = [&](u32 acc, auto&&... units) {
      multiply<Groups>(input, totals + acc * kColumnTiles * 32, round > 0, units...);
    };
    const auto alone = [&](u32 acc) { with_unit(acc, [&](auto unit) { product(acc, unit); }); };

    if constexpr (Early == 2) {
      if (has_unit()) product(0, early[0], early[1]);
    } else if constexpr (Early == 1) {
      if (T::kPaired && has_next(0)) {
        with_type_of(1, [&](auto g) {
          if (has_unit()) product(0, early[0], decoder(g, 0));
          tape.advance(span(g));
        });
      } else {
        if (has_unit()) product(0, early[0]);
        if constexpr (!T::kPaired && T::kMatrices == 2) alone(1);
      }
    }
    if constexpr (T::kAccumulators > kBegin) {
#pragma unroll 1
      for (u32 acc = kBegin; acc < accumulators; acc += kStride) {
        if constexpr (!T::kPaired) {
          static_for<kStride>([&](auto next) { alone(acc + next); });
        } else if (T::kAccumulators > kBegin + 1 && has_next(acc) && same_types(acc, acc + 1)) {
          with_type_of(acc, [&](auto g) {
            if (has_unit()) product(acc, decoder(g, 0), decoder(g, span(g)));
            tape.advance(2 * span(g));
          });
        } else {
#pragma unroll 1
          for (u32 next = acc; next < min(acc + 2, accumulators); ++next) alone(next);
        }
      }
    }
  }

 private:
  INLINE bool has_unit() const { return T::kUnits % kWarps == 0 || round * kWarps + warp < T::kUnits; }
  INLINE bool same_types(u32 a, u32 b) const {
    return !(T::kTypes & (T::kTypes - 1)) || type_of(entry_of(a)) == type_of(entry_of(b));
  }
  template <class Use>
  INLINE void with_type_of(u32 acc, Use use) const {
    with_type<T::kTypes>(type_of(entry_of(acc)), use);
  }

  // Calls `use` with the decoder of this warp's next unit, if it has one.
  template <class Use>
  INLINE void with_unit(u32 acc, Use use) const {
    with_type_of(acc, [&](auto g) {
      using U = Unit<decltype(g)>;
      if (has_unit()) {
        if constexpr (!T::kResident)
          tape.wait(launch, warp * U::bytes(), warp * U::bytes() + U::bytes(Groups));
        use(decoder(g, 0));
      }
      tape.advance(span(g));
    });
  }

  // The bytes of all the warps' units for one accumulator.
  template <class G>
  INLINE u32 span(G g) const {
    return round < T::kRounds - 1 ? kWarps * Unit<G>::bytes()
                                  : T::last_bytes(g, (T::kUnits - 1) % kWarps + 1);
  }
  template <class G>
  INLINE auto decoder(G, u32 ahead) const {
    return Decoder<G, Groups, false, T::kRefills ? 2 : 0>(tape.at(ahead + warp * Unit<G>::bytes()));
  }
};

// Calls `use` with a warp's part in round `base` + Held. A short unit has a loop of its own.
template <class T, int Held, class EntryOf, class Use>
INLINE void with_round(const Launch& launch, TapeReader& tape, EntryOf entry_of, u32 warp, int base,
                       Use use) {
  constexpr int kEarly = Held == 0 ? T::kEarly : 0;
  const int round = base + Held;
  if constexpr (T::kLastGroups < kGroups && Held == (T::kRounds - 1) % T::kHeld)
    if (T::kUnits == 1 || round * kWarps + warp >= T::kUnits - 1)
      return use(Round<T, T::kLastGroups, kEarly, EntryOf>{launch, tape, entry_of, warp, round});
  if constexpr (T::kLastGroups == kGroups || T::kUnits > 1)
    use(Round<T, kGroups, kEarly, EntryOf>{launch, tape, entry_of, warp, round});
}

// Waits for all the weights of a stage that is resident.
template <class Projection, class T>
INLINE void wait_for_weights(const Launch& launch, const TapeReader& tape,
                             const BlockShare<Projection, T>& share) {
  u32 bytes = 0;
#pragma unroll
  for (u32 acc = 0; acc < T::kAccumulators; ++acc)
    with_type<T::kTypes>(type_of(share.entries(0)(acc)), [&](auto g) {
      bytes += acc < share.tiles * T::kMatrices ? T::last_bytes(g, T::kUnits) : 0;
    });
  tape.wait(launch, 0, bytes);
}

// What a warp keeps in registers from one pass to the next. As members of `Mainloop`, these arrays would keep
// the optimiser from seeing its pointers until late.
template <class T>
struct Operands {
  DecodedUnit early[max_of(T::kEarly, 1)] = {};
  InputFragments<T::kHeld> fragments;
  f16x2 means[T::kHeld][kColumnTiles];
  Squares<T::kRounds> squares;
};

// Reads the input and the ring. Leaves this warp's sums, and its part of the input's sum of squares, in
// shared memory.
template <class Projection, class T>
struct Mainloop {
  static constexpr int kRounds = T::kRounds, kHeld = T::kHeld;
  const Launch& launch;
  TapeReader& tape;
  const BlockShare<Projection, T>& share;
  float4* const totals =
      materialize(&shared().warp[share.warp].sums[0][0][sum_slot(lane_id() / 4, lane_id() % 4)]);

  // An input that fits in registers is received here, once. A longer one is received again for each pass.
  INLINE void prologue(Operands<T>& held) const {
    if constexpr (T::kEarly > 0)
      with_round<T, 0>(launch, tape, share.entries(0), share.warp, 0,
                       [&](const auto& round) { round.decode_early(held.early, accumulators_from(0)); });
    if constexpr (kRounds == kHeld) receive_input(held, 0);
    // A longer input leaves no registers for these yet.
    if constexpr (kRounds == 1) held.squares.request(share.p.input(), share.warp);
  }

  // Multiplies the pass that begins with the block's tile `first`.
  INLINE void run(Operands<T>& held, u32 first) const {
    const u32 accumulators = accumulators_from(first);
    Accumulator lone;
    if constexpr (T::kRefills) held.fragments.clear();
#pragma unroll 1
    for (int base = 0; base < kRounds; base += kHeld) {
      if constexpr (kRounds > kHeld) receive_input(held, base);
      if (first == 0 && base == 0) stamp(launch, share.p.layer, Projection::kStage, kReceived);
      static_for<kHeld>([&](auto nth) {
        if (kRounds % kHeld && base + nth >= kRounds) return;
        const UnitInput input{held.fragments.x[nth], held.fragments.huge >> 2 * kColumnTiles * nth,
                              held.means[nth]};
        with_round<T, nth>(launch, tape, share.entries(first), share.warp, base, [&](const auto& round) {
          if constexpr (T::kRefills)
            round.run(input, lone, held.early,
                      held.fragments.refill(share.p.input(), (base + kHeld) * kWarps + share.warp, nth));
          else if constexpr (T::kLone)
            round.run(input, lone, held.early, [](int) {});
          else
            round.run(input, totals, accumulators, held.early);
        });
      });
    }
    if constexpr (T::kLone) lone.store(totals);
    if (T::kNormed && first == 0) {
      if constexpr (kRounds > 1) held.squares = {}, held.squares.request(share.p.input(), share.warp);
      held.squares.publish(launch, share.p.input(), share.warp);
    }
  }

 private:
  INLINE u32 accumulators_from(u32 first) const {
    return T::kMatrices * (T::kPass == 1 ? 1 : min(T::kPass, share.tiles - first));
  }

  // From round `base` on.
  INLINE void receive_input(Operands<T>& held, int base) const {
    const int first = base * kWarps + share.warp;
    if constexpr (T::kRefills)
      held.fragments.receive(launch, share.p.input(), first, base > 0);
    else
      receive(held.fragments, launch, share.p.input(), first);
    if constexpr (any_centred<T::kTypes>()) {
      const GroupMeans means;
#pragma unroll
      for (int i = 0; i < kHeld * kColumnTiles; ++i)
        held.means[i / kColumnTiles][i % kColumnTiles] =
            means.of(held.fragments.x[i / kColumnTiles][i % kColumnTiles]);
    }
  }
};

}  // namespace mk::gemm
