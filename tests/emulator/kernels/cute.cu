// Kernels whose fragment layouts and barrier protocol come from CuTe and CUTLASS rather than from us.
#include <cutlass/arch/barrier.h>

#include <cute/tensor.hpp>

using namespace cute;

constexpr int kM = 32, kN = 32, kK = 64;

// C[m][n] += sum over k of A[m][k] B[n][k], on one warp. Operands reach registers through `Load`.
template <class Operation, class Load, class Order>
__device__ void multiply(const void* a, const void* b, void* c) {
  using Traits = MMA_Traits<Operation>;
  using In = typename Traits::ValTypeA;
  __shared__ alignas(16) In tile_a[kM * kK], tile_b[kN * kK];
  Tensor sa = make_tensor(make_smem_ptr(tile_a), Shape<Int<kM>, Int<kK>>{}, Order{});
  Tensor sb = make_tensor(make_smem_ptr(tile_b), Shape<Int<kN>, Int<kK>>{}, Order{});
  for (int i = threadIdx.x; i < kM * kK; i += 32) {
    sa(i / kK, i % kK) = static_cast<const In*>(a)[i];
    sb(i / kK, i % kK) = static_cast<const In*>(b)[i];
  }
  __syncthreads();

  auto mma = make_tiled_mma(Operation{}, Layout<Shape<_1, _1, _1>>{}, Tile<Int<kM>, Int<kN>, Int<kK>>{});
  auto mine = mma.get_slice(threadIdx.x);
  Tensor out = mine.partition_C(make_tensor(make_gmem_ptr(static_cast<typename Traits::ValTypeC*>(c)),
                                            Shape<Int<kM>, Int<kN>>{}, LayoutRight{}));
  Tensor ra = mine.partition_fragment_A(sa);
  Tensor rb = mine.partition_fragment_B(sb);
  Tensor rc = mine.make_fragment_C(out);
  auto load_a = make_tiled_copy_A(Copy_Atom<Load, In>{}, mma);
  auto load_b = make_tiled_copy_B(Copy_Atom<Load, In>{}, mma);
  copy(load_a, load_a.get_slice(threadIdx.x).partition_S(sa), load_a.get_slice(threadIdx.x).retile_D(ra));
  copy(load_b, load_b.get_slice(threadIdx.x).partition_S(sb), load_b.get_slice(threadIdx.x).retile_D(rb));
  copy(out, rc);
  gemm(mma, ra, rb, rc);
  copy(rc, out);
}

#define PRODUCT(name, ...) \
  extern "C" __global__ void name(const void* a, const void* b, void* c) { multiply<__VA_ARGS__>(a, b, c); }

PRODUCT(m16n8k8, SM75_16x8x8_F32F16F16F32_TN, DefaultCopy, LayoutRight)
PRODUCT(m16n8k8_ldmatrix, SM75_16x8x8_F32F16F16F32_TN, SM75_U32x4_LDSM_N, LayoutRight)
PRODUCT(m16n8k8_ldmatrix_trans, SM75_16x8x8_F32F16F16F32_TN, SM75_U16x4_LDSM_T, LayoutLeft)
PRODUCT(m8n8k16_s8, SM75_8x8x16_S32S8S8S32_TN, DefaultCopy, LayoutRight)
#if __CUDA_ARCH__ >= 800
PRODUCT(m16n8k16, SM80_16x8x16_F32F16F16F32_TN, DefaultCopy, LayoutRight)
PRODUCT(m16n8k16_half_sums, SM80_16x8x16_F16F16F16F16_TN, DefaultCopy, LayoutRight)
PRODUCT(m16n8k16_u8, SM80_16x8x16_S32U8U8S32_TN, DefaultCopy, LayoutRight)
PRODUCT(m16n8k32_s8, SM80_16x8x32_S32S8S8S32_TN, DefaultCopy, LayoutRight)
#endif

extern "C" __global__ void transpose(unsigned* tile) {
  SM75_U32x1_MOVM_T::copy(tile[threadIdx.x], tile[threadIdx.x]);
}

#if __CUDA_ARCH__ >= 900
// One thread feeds a ring of two stages; the second warp sums what passes through it.
extern "C" __global__ void ring(const int* in, int* out, int tiles) {
  __shared__ alignas(16) int stages[2][32];
  __shared__ cutlass::arch::ClusterTransactionBarrier::ValueType full[2], empty[2];
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  if (threadIdx.x == 0) {
    for (int s = 0; s < 2; ++s) Barrier::init(full + s, 1), Barrier::init(empty + s, 32);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  for (int i = 0; i < tiles; ++i) {
    int s = i % 2, parity = i / 2 % 2;
    if (threadIdx.x == 0) {
      Barrier::wait(empty + s, parity ^ 1);
      cutlass::arch::fence_view_async_shared();
      Barrier::arrive_and_expect_tx(full + s, sizeof stages[s]);
      SM90_BULK_COPY_G2S::copy(in + 32 * i, full + s, stages[s], sizeof stages[s]);
    } else if (threadIdx.x >= 32) {
      Barrier::wait(full + s, parity);
      out[threadIdx.x - 32] += (i + 1) * stages[s][threadIdx.x - 32];
      Barrier::arrive(empty + s);
    }
  }
}
#endif
