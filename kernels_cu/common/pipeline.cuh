// A producer-consumer pipeline over a circular buffer of shared-memory stages, synchronized by mbarriers.
//
//   producer (one thread)                                  consumers (whole warps)
//     pipeline.wait_empty(state);                            pipeline.wait_full(state);
//     tma_load(..., pipeline.expect_bytes(state, bytes));    ... read the buffers of state.stage ...
//     state.advance();                                       pipeline.release_stage(state.stage);
//                                                            state.advance();
//
// The kernel owns the stages' buffers, and indexes them by state.stage.
#pragma once
#include "common/ptx.cuh"

// One role's position in the pipeline. Each thread keeps its own, and all roles start from {stage_count}.
struct PipelineState {
  int stage_count;
  int stage = 0;
  u32 phase = 0;  // the parity of the completed passes over the stages

  __device__ void advance() {
    ++stage;
    if (stage == stage_count) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// The barriers, in shared memory. The stage count is a run-time value of at most kMaxStages.
template <int kMaxStages>
struct Pipeline {
  static_assert(kMaxStages > 0, "a pipeline needs at least one stage");

  Mbarrier full_barrier[kMaxStages];   // completes when the stage's expected bytes have been written
  Mbarrier empty_barrier[kMaxStages];  // completes when every consumer has released the stage

  // One thread calls this for each stage. A __syncthreads must follow before any other call.
  __device__ void init_stage(u32 stage, u32 consumer_arrival_count, u32 producer_arrival_count = 1) {
    full_barrier[stage].init(producer_arrival_count);
    empty_barrier[stage].init(consumer_arrival_count);
  }

  // Returns at once in the first pass, since every stage starts empty.
  __device__ void wait_empty(const PipelineState& state) { empty_barrier[state.stage].wait(state.phase ^ 1); }

  // One producer arrival, with the total of its loads. Returns the barrier that those loads must signal.
  __device__ Mbarrier& expect_bytes(const PipelineState& state, u32 byte_count) {
    full_barrier[state.stage].arrive_expect_tx(byte_count);
    return full_barrier[state.stage];
  }

  // For producers that write the stage with ordinary stores. Each of their threads is one arrival.
  __device__ void commit_stage(const PipelineState& state) { full_barrier[state.stage].arrive(); }

  // For an empty barrier that counts threads and not warps. racecheck then sees that every lane has finished reading.
  __device__ void release_stage_per_thread(int stage) { empty_barrier[stage].arrive(); }

  __device__ bool is_full(const PipelineState& state) { return full_barrier[state.stage].has_completed(state.phase); }

  __device__ void wait_full(const PipelineState& state) { full_barrier[state.stage].wait(state.phase); }

  // Every lane of a consumer warp calls this, after the last wgmma that reads the stage has completed.
  // It takes an index, since a consumer may release a stage after it has advanced to the next.
  __device__ void release_stage(int stage) {
    __syncwarp();
    empty_barrier[stage].arrive_for_warp();
  }
};
