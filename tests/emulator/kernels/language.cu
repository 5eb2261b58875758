// Ordinary CUDA C: control flow, state spaces and warp primitives.
#define KERNEL extern "C" __global__ void
#define TID threadIdx.x

__constant__ short squares[6] = {0, -1, 4, -9, 16};
__device__ const long long big[2] = {-5, 1ll << 40};
__device__ int launches = 100;

struct Table {
  char tag;
  int values[380];
};

__device__ __noinline__ int collatz_steps(unsigned n) {
  int steps = 0;
  for (; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
  return steps;
}

KERNEL diverge(int* out) {
  int steps = TID % 3 ? collatz_steps(TID + 1) : -collatz_steps(2 * TID + 1);
  out[TID] = __shfl_xor_sync(~0u, steps, 1);
}

KERNEL jump_table(int* out) {
  asm("{T: .branchtargets A, B, C; brx.idx %1, T; A: add.s32 %0, %0, 1; B: add.s32 %0, %0, 10; C: add.s32 "
      "%0, %0, 100;}"
      : "+r"(out[TID])
      : "r"(TID % 3));
}

KERNEL state_spaces(const __grid_constant__ Table table, long long* out) {
  __shared__ int in_shared[32];
  int in_local[8];
  for (int i = 0; i < 8; ++i) in_local[(i + TID) % 8] = i;
  in_shared[TID] = 1000 + TID;
  __syncwarp();
  const int* places[] = {&table.values[11 * TID], &in_shared[31 - TID], &in_local[0], &launches};
  out[TID] = *places[TID % 4] + squares[TID % 6] + big[TID % 2] + table.tag;
}

KERNEL coordinates(int* out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  atomicAdd(&out[block * blockDim.x * blockDim.y * blockDim.z + thread],
            __shfl_sync(__activemask(), 1, thread % 32) + thread);
}

KERNEL warp_primitives(const int* in, int (*out)[64]) {
  int x = in[TID];
  out[0][TID] = __shfl_up_sync(~0u, x, 3, 8);
  out[1][TID] = __shfl_down_sync(~0u, x, 5, 16);
  out[2][TID] = __shfl_sync(~0u, x, 6, 4);
  out[3][TID] = __ballot_sync(~0u, x > 0);
  out[4][TID] = __match_any_sync(~0u, x);
  out[5][TID] = __all_sync(15u << (TID & 28), x > -4);
  out[6][TID] = __syncthreads_count(x > 0);
#if __CUDA_ARCH__ >= 800
  out[7][TID] = __reduce_min_sync(15u << (TID & 28), x);
#endif
}

KERNEL library_maths(const float* in, float (*out)[256]) {
  float x = in[TID];
  out[0][TID] = logf(x);
  out[1][TID] = log1pf(x);
  out[2][TID] = expf(-x / 1e4f);
  out[3][TID] = sinf(x);
  out[4][TID] = powf(x, 1.5f);
  out[5][TID] = erff(x);
  out[6][TID] = cos(double(x));
}

KERNEL swap_halves(uint4* words) {
  asm volatile(
      "{.reg .b128 w; .reg .b64 a, b; ld.relaxed.gpu.global.b128 w, [%0]; mov.b128 {a, b}, w;"
      "mov.b128 w, {b, a}; st.relaxed.gpu.global.b128 [%0], w;}" ::"l"(words + TID)
      : "memory");
}

KERNEL copy_with_zero_fill(const unsigned char* in, uint4* out) {
#if __CUDA_ARCH__ >= 800
  __shared__ uint4 tile[17];
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2; cp.async.wait_all;" ::"r"(
                   unsigned(__cvta_generic_to_shared(tile + TID))),
               "l"(in), "r"(TID)
               : "memory");
  out[TID] = tile[TID];
#endif
}

// Answers each of the host's numbers with its double, until it reads 0xffffffff.
KERNEL echo(volatile unsigned* words) {
  for (unsigned last = 0; last != ~0u; words[1] = 2 * last)
    for (unsigned before = last; (last = words[0]) == before;) continue;
}

KERNEL poke(char* base, unsigned long long offset) { base[offset] += 42; }
