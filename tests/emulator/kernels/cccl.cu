// Kernels whose PTX comes from CUB, libcu++ and cooperative groups rather than from us.
#include <cooperative_groups.h>

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/barrier>
#include <cuda/ptx>

constexpr int kThreads = 128;

extern "C" __global__ void scan_reduce_sort(const int* in, int* sums, float* total, int* sorted) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Reduce = cub::BlockReduce<float, kThreads>;
  using Sort = cub::BlockRadixSort<int, kThreads, 1>;
  __shared__ Scan::TempStorage scan;
  __shared__ Reduce::TempStorage reduce;
  __shared__ Sort::TempStorage sort;
  int x[1] = {in[threadIdx.x]};
  Scan(scan).InclusiveSum(x[0], sums[threadIdx.x]);
  float sum = Reduce(reduce).Sum(float(x[0]));
  if (threadIdx.x == 0) *total = sum;
  Sort(sort).Sort(x);
  sorted[threadIdx.x] = x[0];
}

// Each round moves every value one block along.
extern "C" __global__ void rotate(int* data, int rounds) {
  cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  for (int round = 0; round < rounds; ++round) {
    int value = data[(grid.thread_rank() + blockDim.x) % grid.size()];
    grid.sync();
    data[grid.thread_rank()] = value + 1;
    grid.sync();
  }
}

// memcpy_async is cp.async.bulk on sm_90, cp.async on sm_80, and plain loads before that.
extern "C" __global__ void reverse_tiles(const int* in, int* out, int tiles) {
  __shared__ alignas(16) int tile[kThreads];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  auto block = cooperative_groups::this_thread_block();
  if (threadIdx.x == 0) init(&barrier, kThreads);
  for (int i = 0; i < tiles; ++i) {
#if __CUDA_ARCH__ >= 900
    cuda::ptx::fence_proxy_async();
#endif
    block.sync();
    cuda::memcpy_async(block, tile, in + i * kThreads, cuda::aligned_size_t<16>(sizeof tile), barrier);
    barrier.arrive_and_wait();
    out[i * kThreads + threadIdx.x] = tile[kThreads - 1 - threadIdx.x];
  }
}
