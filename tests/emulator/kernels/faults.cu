// Kernels with one defect each, on the line marked with the kernel's name, and a few that only look
// defective. Each is launched with 2 blocks of 64 threads, 256 bytes of dynamic shared memory, 64 zeroed
// words and a 1.
#define KERNEL(name) extern "C" __global__ void name(unsigned* data, unsigned one)
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")
#define TID threadIdx.x

extern __shared__ __align__(16) unsigned dynamic[];
__constant__ unsigned table[4] = {1, 2, 3, 4};

__device__ __forceinline__ unsigned shared(const void* p) { return __cvta_generic_to_shared(p); }

KERNEL(global_overrun) {
  if (blockIdx.x == 1) data[TID + one] = 1;  // global_overrun
}

KERNEL(null_pointer) {
  data[0] = **reinterpret_cast<unsigned**>(data);  // null_pointer
}

KERNEL(dynamic_shared_overrun) {
  data[TID] = dynamic[TID + one];  // dynamic_shared_overrun
}

KERNEL(static_shared_overrun) {
  __shared__ volatile unsigned tile[64];
  tile[TID + one] = 1;  // static_shared_overrun
}

KERNEL(constant_overrun) {
  data[TID] = table[4 * one];  // constant_overrun
}

KERNEL(misaligned_vector) {
  data[0] = __ldcg(reinterpret_cast<uint4*>(data + one)).y;  // misaligned_vector
}

KERNEL(misaligned_bulk_copy) {
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%0+128];" ::"r"(
          shared(dynamic)),
      "l"(data + one));
}

KERNEL(copy_left_in_flight) {
  if (TID) return;
  PTX("mbarrier.init.shared.b64 [%0+128], 1;" ::"r"(shared(dynamic)));
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%0+128];" ::"r"(
          shared(dynamic)),
      "l"(data));
}

KERNEL(uninitialised_mbarrier) {
  PTX("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared(dynamic)));  // uninitialised_mbarrier
}

KERNEL(endless_spin) {
  if (TID == 5)
    while (!*(volatile unsigned*)(data + 3)) continue;  // endless_spin
  __syncthreads();
  data[TID] = 1;
}

KERNEL(missing_arrival) {
  if (TID == 0) PTX("mbarrier.init.shared.b64 [%0], 65;" ::"r"(shared(dynamic)));
  __syncthreads();
  PTX("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared(dynamic)));
  PTX("{.reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra L;}" ::"r"(shared(dynamic)));
}

KERNEL(barrier_count_too_high) {
  PTX("bar.sync 1, 96;" ::);  // barrier_count_too_high
  data[TID] = 1;
}

KERNEL(barrier_in_both_branches) {
  if (TID & one) {
    PTX("bar.sync 0; // odd" ::);  // barrier_in_both_branches
    data[TID] = 1;
  } else {
    data[TID] = 2;
    PTX("bar.sync 0; // even" ::);
  }
}

KERNEL(barrier_in_one_branch) {
  if (TID < 16 * one) __syncthreads();  // barrier_in_one_branch
  data[TID] = 1;
}

KERNEL(barrier_in_uneven_loop) {
#pragma unroll 1
  for (int i = 0; i <= TID / 32 * one; ++i) __syncthreads();  // barrier_in_uneven_loop
  data[TID] = 1;
}

KERNEL(absent_from_own_mask) {
  data[TID] = __shfl_sync(0xffff, TID, one);  // absent_from_own_mask
}

KERNEL(traps) {
  if (TID == 9 * one) __trap();  // traps
}

KERNEL(unknown_opcode) {
  PTX("discard.global.L2 [%0], 128;" ::"l"(data));  // unknown_opcode
}

KERNEL(unknown_modifier) { PTX("prmt.b32.f4e %0, %1, %1, %1;" : "=r"(data[TID]) : "r"(one)); }

KERNEL(early_return) {
  if (TID >= 40 * one) return;
  dynamic[TID] = TID;
  __syncthreads();
  data[TID] = dynamic[39 - TID];
}

KERNEL(spin_with_deadline) {
  unsigned long long start, now;
  PTX("mov.u64 %0, %%globaltimer;" : "=l"(start) :);
  do PTX("mov.u64 %0, %%globaltimer;" : "=l"(now) :);
  while (!*(volatile unsigned*)data && now - start < 60'000'000'000);
}

KERNEL(long_loop_on_one_word) {
  unsigned sum = 0;
  if (TID == 0)
    for (int i = 0; i < 200'000; ++i) sum += *(volatile unsigned*)dynamic;
  data[TID] = sum;
}
