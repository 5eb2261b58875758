// The whole model, in one cooperative launch with one block on each SM. docs/kernel.md is the guide to it.
#include "attention/attention.cuh"
#include "attention/merge.cuh"
#include "attention/requests.cuh"
#include "attention/schedule.cuh"
#include "common/block.cuh"
#include "common/shapes.cuh"
#include "common/sync.cuh"
#include "config.cuh"
#include "gemm/pipeline.cuh"
#include "gemm/project.cuh"
#include "gemm/routed_down.cuh"
#include "gemm/routed_pipeline.cuh"
#include "model/experts.cuh"
#include "model/stages.cuh"
#include "model/step.cuh"
#include "sampling/guide.cuh"
#include "sampling/sample.cuh"

namespace mk {

extern "C" __global__ void __launch_bounds__(kThreads + 32 * kProducerWarps, 1)
    monokernel(const __grid_constant__ Launch launch) {
  if (is_cancelled(launch)) return;
  if (kRouted) begin_routing(launch);
  begin_launch(launch);
  if (take_role() == kProducer)
    return kRouted ? gemm::produce_routed_weights(launch) : gemm::produce_weights(launch);

  gemm::TapeReader tape;
  do {
    begin_step(launch);
    attention::plan_attention(launch);
    embed(launch);
#pragma unroll 1
    for (int layer = 0; layer < kLayers; ++layer) {
      // clang-format off
      hand_over(launch, layer);    gemm::project(launch, tape, Qkv{launch, layer});
      hand_over(launch, layer);    attention::attend(launch, layer);
                                   attention::merge_splits(launch, layer);
      hand_over(launch, layer);    gemm::project(launch, tape, AttentionOutput{launch, layer});
      if constexpr (kRouted) {
        hand_over(launch, layer);  gemm::project(launch, tape, Router{launch, layer});
        tape.end_segment();        choose_experts(launch, layer);
                                   gemm::project(launch, tape, ExpertGateUp{launch, layer});
        tape.end_segment();
                                   attention::prefetch_next_layer<attention::kBeforeDown>(launch, layer);
        hand_over(launch, layer);  gemm::project_routed(launch, tape, ExpertDown{{launch, layer}});
        tape.end_segment();
      } else {
        hand_over(launch, layer);  gemm::project(launch, tape, GateUp{launch, layer});
                                   attention::prefetch_next_layer<attention::kBeforeDown>(launch, layer);
        hand_over(launch, layer);  gemm::project(launch, tape, Down{launch, layer});
      }
      // clang-format on
    }
    if (launch.kind == kPrefill && launch.steps > 1) read_stop_request(launch);
    if (kGuided) sampling::consult_guides(launch);
    sync_grid(launch);  // hands over the head's input, and publishes this step's KV, tokens, marks and masks
    if (launch.kind != kPrefill) read_stop_request(launch), gemm::project(launch, tape, Head{launch});
    tape.end_segment();
    if (launch.kind != kPrefill) sampling::sample(launch);
  } while (launch.kind != kPrefill ? end_step(launch) : end_prefill_step(launch));
  end_launch(launch);
}

}  // namespace mk
