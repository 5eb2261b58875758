// Kernels whose costs can be worked out by hand.
#define KERNEL extern "C" __global__ void

__device__ __forceinline__ float fetch(const float* p) {
  return *p;  // the load
}

KERNEL gather(const float* in, float* out, int stride) {
  out[threadIdx.x] = fetch(in + threadIdx.x * stride);  // the call
}

template <class T>
__device__ void scatter_shared(int stride) {
  __shared__ T tile[1024];
  unsigned address = __cvta_generic_to_shared(tile + threadIdx.x * stride);
  if (sizeof(T) == 4) asm volatile("st.shared.u32 [%0], %0;" ::"r"(address));
  if (sizeof(T) == 16) asm volatile("st.shared.v4.u32 [%0], {%0, %0, %0, %0};" ::"r"(address));
}

KERNEL shared_words(int stride) { scatter_shared<int>(stride); }
KERNEL shared_vectors(int stride) { scatter_shared<int4>(stride); }

// Each lane names 16 bytes, `stride` times that apart.
KERNEL shared_tiles(int stride) {
  __shared__ int4 tile[1024];
  asm volatile("{.reg .b32 t<4>; ldmatrix.sync.aligned.m8n8.x4.shared.b16 {t0,t1,t2,t3}, [%0];}" ::"r"(
      unsigned(__cvta_generic_to_shared(tile + threadIdx.x * stride))));
}

__device__ int4 rows[32];

KERNEL shared_copies(int stride) {
  __shared__ int4 tile[1024];
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.wait_all;" ::"r"(
                   unsigned(__cvta_generic_to_shared(tile + threadIdx.x * stride))),
               "l"(__cvta_generic_to_global(rows + threadIdx.x)));
}

KERNEL products(int count) {
#pragma unroll 1
  for (int i = 0; i < count; ++i)
    asm volatile(
        "{.reg .b32 a, c<4>; mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {c0,c1,c2,c3}, {a,a}, {a}, "
        "{c0,c1,c2,c3};}");
}

// Each block reads its neighbour's word whether or not that is written yet.
KERNEL unsynchronised(volatile int* words, int* seen) {
  words[blockIdx.x] = 1;
  seen[blockIdx.x] = words[(blockIdx.x + 1) % gridDim.x];
}

KERNEL read_fresh_memory(const unsigned* fresh, const uint4* in, unsigned* out) {
  __shared__ uint4 tile[2];
  volatile uint4* view = tile;
  out[0] = *fresh;
  out[1] = view[0].x;
  view[1].x = 0;
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(tile + 1))), "l"(in)
      : "memory");
  out[2] = view[1].x;
  asm volatile("cp.async.wait_all;" ::: "memory");
  out[3] = view[1].x;
}
