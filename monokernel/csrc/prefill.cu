// Wide prefill: many tokens through some layers, in one cooperative launch. docs/prefill.md is the guide to
// it.
#include "common/shapes.cuh"
#include "config.cuh"
#include "prefill/attention.cuh"
#include "prefill/block.cuh"
#include "prefill/experts.cuh"
#include "prefill/grouping.cuh"
#include "prefill/input.cuh"
#include "prefill/project.cuh"
#include "prefill/residual.cuh"
#include "prefill/tiling.cuh"

namespace mk::prefill {

extern "C" __global__ void __launch_bounds__(kThreads, 1) prefill(const __grid_constant__ Launch launch) {
  if (launch.first == 0) embed(launch);
#pragma unroll 1
  for (Projection p{launch.first}; p.number < launch.end; p = p.next()) {
    if (p.kind() == kAttentionOutput) {
      attend(launch, p);                     // it begins with a grid barrier
      if (kRouted) p = {p.afresh().number};  // so `routes` takes no register through it
    }
    if (kRouted && p.kind() == kGateUp) {
      group_rows(launch, p.afresh());
    } else {
      prefetch_weights(launch, p.afresh());
      if (p.number == 0 || p.number > launch.first) hand_over(launch, p.afresh());
    }
    if (p.number == launch.reports_at) report_to_host(launch);
    project(launch, p);
    if (kRouted && p.kind() == kDown) add_experts(launch, p.afresh());
  }
  hand_over(launch, Projection{launch.end});  // to the next slice, or to the head
}

}  // namespace mk::prefill
