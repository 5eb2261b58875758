// The kernels of `monokernel doctor` and of the first-use check: the primitives one by one, and stress tests
// of what blocks rely on to reach each other. runtime/doctor holds the expected results.
#include "common/ptx.cuh"
#include "common/shapes.cuh"
#include "common/shared.cuh"
#include "common/sync.cuh"
#include "common/types.cuh"
#include "common/warp.cuh"
#include "config.cuh"

namespace mk {

INLINE u32 bits(float x) { return __float_as_uint(x); }
INLINE float real(u32 x) { return __uint_as_float(x); }

// One warp applies a primitive to its lanes' operands, which lie at `in[0]` and `in[32]`.
INLINE uint4 apply(const Doctor& job, Probe probe, const uint4* in) {
  __shared__ u64 word;
  const uint4 a = in[0], b = in[32];
  switch (probe) {
    case kProbeConvert:
      return {to_f16x2(real(a.x), real(a.y)), bits(first_of(b.x)), bits(second_of(b.x)), 0};
    case kProbeSubnormals:
      return {f16x2_fma(a.x, b.x, b.y), f16x2_fma(a.y, both_first(b.x), both_second(b.y)),
              f16x2_mul(a.z, b.z), f16x2_sub(f16x2_neg(a.w), f16x2_neg(a.z))};
    case kProbeBits:
      return {and_or(a.x, a.y, a.z), select_bits(a.w, xor_three(a.x, a.y, a.z), b.z), rotate_right(a.w, b.x),
              permute(a.x, a.y, b.y)};
    case kProbeFastMath:
      return {bits(fast_exp2(real(a.x))), bits(fast_log2(real(a.y))), bits(fast_reciprocal(real(a.z))),
              bits(fast_rsqrt(real(a.w)))};
    case kProbeMma: {
      float c[4] = {real(b.z), real(b.w), real(b.w), real(b.z)};
      mma(c, a, b.x, b.y), mma(c, uint2{a.x, a.y}, b.y);
      return {bits(c[0]), bits(c[1]), bits(c[2]), bits(c[3])};
    }
    case kProbeShuffles:
      return {warp_sum(a.x), warp_max<4>(a.y) ^ highest_in_warp(a.x), inclusive_sum(a.z),
              u32(count_lanes(a.w & 1))};
    case kProbeLoads: {
      prefetch_to_l2(in - lane_id(), 512);
      const uint4 nc = load_streaming(in), whole = load_relaxed(in), four = load_relaxed_four(&in->x);
      const ulonglong2 two = load_relaxed_two(reinterpret_cast<const u64*>(in));
      return {nc.x ^ nc.w, whole.y ^ whole.z, four.z ^ four.x, u32(two.x) ^ u32(two.y >> 32)};
    }
    case kProbeSharedAtomics: {
      if (lane_id() == 0) word = 0;
      __syncwarp();
      atomicMax(&word, u64(a.y) << 32 | a.x);
      __syncwarp();
      return {u32(word), u32(word >> 32), 0, 0};
    }
    case kProbeHostMemory:
      if (lane_id() == 0) store_to_host(&job.launch.mailbox->tokens[0][0], u64(a.y) << 32 | a.x);
      return {load_from_host(&job.launch.mailbox->stop), 0, 0, 0};
    default:
      return {};
  }
}

// `argument` names the primitive.
extern "C" __global__ void primitive(const __grid_constant__ Doctor job) {
  job.packets[64 + lane_id()] = apply(job, Probe(job.argument), job.packets + lane_id());
}

// A packet whose four parts each tell the round `n` that wrote them, and differ in most bits. Zeros are one.
INLINE uint4 sealed(u32 n) { return {n, n * 0x9E3779B1u, n * 0x85EBCA6Bu, n * 0xC2B2AE35u}; }
// The factors' inverses, modulo 2^32.
INLINE uint4 rounds_of(uint4 w) { return {w.x, w.y * 0x0E8B2F51u, w.z * 0xA5CB9243u, w.w * 0x7ED1B41Du}; }

// Half of the warps rewrite this block's packets `argument` times while the others read the next block's.
// Some warps move all their lanes' packets at once, and some every eighth, as the projections do. Counts the
// torn packets; the reads that saw a new value, which show that reads and writes did overlap; and the packets
// whose last part was newer than another.
extern "C" __global__ void tear_words(const __grid_constant__ Doctor job) {
  constexpr int kPackets = kThreads / 2;
  const u32 own = thread_id() % kPackets;
  if (own / 32 % 2 && lane_id() % 8) return;
  if (thread_id() < kPackets) {
    for (u32 n = 1; n <= job.argument; ++n)
      store_relaxed(job.packets + block_id() * kPackets + own, sealed(n));
    return;
  }
  u32 torn = 0, changes = 0, early = 0, last = 0;
  for (SpinLimit<kWaitActivations> spin{job.launch}; last != job.argument; spin.tick()) {
    const uint4 seen = rounds_of(load_relaxed(job.packets + (block_id() + 1) % kBlocks * kPackets + own));
    torn += seen.y != seen.x || seen.z != seen.x || seen.w != seen.x;
    early += seen.w > min(seen.x, min(seen.y, seen.z));
    changes += seen.x != last;
    last = seen.x;
  }
  atomicAdd(&job.counts[0], u64(torn)), atomicAdd(&job.counts[1], u64(changes));
  atomicAdd(&job.counts[2], u64(early));
}

// In each of `argument` rounds, every thread writes a value, passes the kernel's grid barrier and reads the
// value of a thread in another block, all with plain accesses. Counts the stale reads, and the barriers.
extern "C" __global__ void soak_barrier(const __grid_constant__ Doctor job) {
  if (thread_id() == 0) shared().step.barriers = job.launch.workspace->counters.barriers;
  u32 stale = 0;
  for (u32 round = 1; round <= job.argument; ++round) {
    // A block can be a barrier ahead of another, so rounds alternate between two sets of values.
    u32* values = &job.packets->x + round % 2 * kBlocks * kThreads;
    values[block_id() * kThreads + thread_id()] = round;
    if (block_id() == round * 7 % kBlocks && warp_id() == round % kWarps) sleep_ns(round % 4 * 200);
    sync_grid(job.launch);
    // The same line is read for several rounds, so that a stale copy would still be in L1.
    stale += values[(block_id() + 1 + round / 8) % kBlocks * kThreads + kThreads - 1 - thread_id()] != round;
  }
  atomicAdd(&job.counts[0], u64(stale));
  if (block_id() == 0 && thread_id() == 0) atomicAdd(&job.counts[1], u64(job.argument));
}

}  // namespace mk
