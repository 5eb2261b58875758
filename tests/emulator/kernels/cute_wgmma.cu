// Warpgroup products whose descriptors, fragment layouts and instructions all come from CuTe.
#include <cutlass/arch/barrier.h>

#include <cute/tensor.hpp>

using namespace cute;
using GMMA::Major, GMMA::ScaleIn;

// C[m][n] += sum over k of A[m][k] B[n][k], for 64 rows, on one warpgroup. Without `accumulates`, C is taken
// as zero. `descriptor` receives B's first, relative to the tile's address.
template <class Operation, class Atom, int kN, int kK>
__device__ void multiply_by_warpgroup(const half_t* a, const half_t* b, float* c, int accumulates,
                                      uint64_t* descriptor) {
  __shared__ alignas(1024) half_t tile_a[64 * kK], tile_b[kN * kK];
  auto tile = [](half_t* at, auto rows) {
    return make_tensor(make_smem_ptr(at), tile_to_shape(Atom{}, make_shape(rows, Int<kK>{}), Step<_2, _1>{}));
  };
  Tensor sa = tile(tile_a, _64{});
  Tensor sb = tile(tile_b, Int<kN>{});
  if constexpr (kN == 64) {  // the layout whose descriptor the checks spell out
    constexpr auto halves = decltype(sb.layout()){};
    static_assert(halves(1, 0) == 16 / 2 && halves(0, 8) == 128 / 2 && halves(8, 0) == 512 / 2);
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < 64 * kK; i += 128) sa(i / kK, i % kK) = a[i];
#pragma unroll 1
  for (int i = threadIdx.x; i < kN * kK; i += 128) sb(i / kK, i % kK) = b[i];
  cutlass::arch::fence_view_async_shared();
  __syncthreads();

  auto mma = make_tiled_mma(Operation{});
  auto mine = mma.get_slice(threadIdx.x);
  Tensor out = mine.partition_C(make_tensor(make_gmem_ptr(c), Shape<_64, Int<kN>>{}, LayoutRight{}));
  Tensor ra = mine.make_fragment_A(mine.partition_A(sa));
  Tensor rb = mine.make_fragment_B(mine.partition_B(sb));
  Tensor rc = mine.make_fragment_C(out);
  if constexpr (is_same_v<typename decltype(ra)::value_type, half_t>) {
    copy(mine.partition_A(sa), ra);
    warpgroup_fence_operand(ra);
  }
  copy(out, rc);
  if (threadIdx.x == 0) *descriptor = rb(0).desc_ - cast_smem_ptr_to_uint(tile_b) / 16;

  mma.accumulate_ = GMMA::ScaleOut(accumulates);
  warpgroup_fence_operand(rc);
  warpgroup_arrive();
  CUTE_UNROLL
  for (int k = 0; k < size<2>(rb); ++k) {
    gemm(mma, ra(_, _, k), rb(_, _, k), rc);
    mma.accumulate_ = GMMA::ScaleOut::One;
  }
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  warpgroup_fence_operand(rc);
  copy(rc, out);
}

#define WARPGROUP(name, n, k, atom, ...)                                                               \
  extern "C" __global__ void name(const half_t* a, const half_t* b, float* c, int accumulates,         \
                                  uint64_t* descriptor) {                                              \
    multiply_by_warpgroup<__VA_ARGS__, GMMA::Layout_##atom##_Atom<half_t>, n, k>(a, b, c, accumulates, \
                                                                                 descriptor);          \
  }

WARPGROUP(registers, 64, 32, K_INTER, SM90_64x64x16_F32F16F16_RS<Major::K, Major::K>)
WARPGROUP(negated_a, 8, 32, K_INTER, SM90_64x8x16_F32F16F16_RS<Major::K, Major::K, ScaleIn::Neg>)
WARPGROUP(negated_b, 16, 32, K_INTER,
          SM90_64x16x16_F32F16F16_SS<Major::K, Major::K, ScaleIn::One, ScaleIn::Neg>)
WARPGROUP(swizzle_32, 16, 32, K_SW32, SM90_64x16x16_F32F16F16_SS<Major::K, Major::K>)
WARPGROUP(transposed, 16, 32, MN_INTER, SM90_64x16x16_F32F16F16_SS<Major::MN, Major::MN>)
WARPGROUP(transposed_32, 32, 32, MN_SW32, SM90_64x32x16_F32F16F16_SS<Major::MN, Major::MN>)
