// A pipelined product on two warpgroups, which test_wgmma.py breaks in many ways. It is computed twice: by
// wgmma, and by mma.sync from the same shared memory.
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")
#define TID threadIdx.x

constexpr int kStages = 3;
constexpr int kStageBytes = 1024;  // 16 columns by 32 of K: core matrices 128 bytes apart in K, and 512 in N

extern __shared__ uint4 dynamic[];

// These keep the compiler from moving the code that uses a register across the statements around them.
__device__ void pin(unsigned (&a)[4]) { PTX("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]) :); }
__device__ void pin(float (&d)[8]) {
  for (float& x : d) PTX("" : "+f"(x) :);
}

__device__ void fence() { PTX("wgmma.fence.sync.aligned;" ::); }
__device__ void commit() { PTX("wgmma.commit_group.sync.aligned;" ::); }
template <int kLeft>
__device__ void wait() {
  PTX("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeft));
}

__device__ unsigned long long descriptor(unsigned address) {
  return (address & 0x3ffff) >> 4 | 128 >> 4 << 16 | 512ull >> 4 << 32;
}

__device__ void wgmma(float (&d)[8], unsigned (&a)[4], unsigned b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, "
      "1, 1, 1, 0;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(b)));
}

__device__ void mma(float (&d)[8], unsigned (&a)[4], unsigned b) {
  unsigned f[4];
  PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]),
      "=r"(f[3]) : "r"(b + TID % 16 * 16 + TID / 16 % 2 * 512));
  for (int i = 0; i < 2; ++i)
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(d[4 * i]), "+f"(d[4 * i + 1]), "+f"(d[4 * i + 2]), "+f"(d[4 * i + 3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(f[2 * i]), "r"(f[2 * i + 1]));
}

__device__ void load(unsigned (&a)[4], const uint4* from) {
  PTX("prefetch.global.L2 [%0];" ::"l"(from));
  PTX("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]),
      "=r"(a[3]) : "l"(from));
}

// The ring of stages begins `offset` bytes into dynamic shared memory. The second warpgroup sits out the
// second tile. `out` receives 16 sums of each thread by wgmma, then 16 by mma.sync.
extern "C" __global__ void pipeline(const uint4* weights, const uint4* b, float* out, int tiles, int offset) {
  unsigned ring = __cvta_generic_to_shared(dynamic) + offset, a[2][4], again[4];
  float sums[2][8] = {}, twin[2][8] = {};
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    unsigned stage = ring + tile % kStages * kStageBytes;
    if (TID < 32) {
      PTX("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(stage + 16 * TID), "l"(b + 64 * tile + TID));
    } else if (TID < 64) {
      dynamic[(offset + tile % kStages * kStageBytes) / 16 + TID] = b[64 * tile + TID];
    }
    PTX("cp.async.wait_all;" ::);
    PTX("fence.proxy.async.shared::cta;" ::);
    if (tile == 1 && TID >= 128) {
      PTX("barrier.sync 1, 256;  // idle" ::);
      wait<0>();  // idle
      continue;
    }
    PTX("barrier.sync 1, 256;  // busy" ::);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      load(a[k], weights + (2 * tile + k) * 256 + TID);
      fence();  // loaded
      wgmma(sums[0], a[k], stage + 256 * k);
      wgmma(sums[1], a[k], stage + 256 * (1 - k));
      commit();  // both
      wait<1>();
      load(again, weights + (2 * tile + k) * 256 + TID);
      mma(twin[0], again, stage + 256 * k), mma(twin[1], again, stage + 256 * (1 - k));
    }
  }
  wait<0>();  // last
  pin(sums[0]), pin(sums[1]);
  mma(sums[0], again, ring), mma(twin[0], again, ring);
  for (int i = 0; i < 16; ++i) out[16 * TID + i] = sums[i / 8][i % 8];
  for (int i = 0; i < 16; ++i) out[16 * (256 + TID) + i] = twin[i / 8][i % 8];
}
