// Loads one warp's boxes by TMA. The first load may be speculative, issued before its row is known.
#pragma once
#include "common/ptx.cuh"

// Every lane of the warp makes every call. `issue(column, row, batch, barrier)` starts loads of `byte_count` in total.
// Unless kEnabled, every call does nothing.
template <bool kEnabled, class Issue>
class BoxLoader {
 public:
  __device__ BoxLoader(Mbarrier& barrier, u32 byte_count, Issue issue)
      : barrier_(barrier), byte_count_(byte_count), issue_(issue) {
    if (kEnabled && get_lane_index() == 0) barrier_.init();
  }

  // No load may be in flight.
  __device__ void start_load(int column, int row, int batch) {
    if (!kEnabled) return;
    __syncwarp();
    if (get_lane_index() == 0) {
      barrier_.arrive_expect_tx(byte_count_);
      issue_(column, row, batch, barrier_);
    }
    // Without this reconvergence point, ptxas treats the loader's state, and the caller's loop, as divergent.
    __syncwarp();
    row_in_flight_ = row;
  }

  // Waits for any load in flight. Required before the box is read or reused, and before the block exits.
  __device__ void wait_load() {
    if (!kEnabled || row_in_flight_ < 0) return;
    barrier_.wait(phase_);
    phase_ ^= 1;
    row_in_flight_ = -1;
  }

  // Starts this load unless it is in flight. A speculative load has the right column and batch, so only `row` is
  // compared.
  __device__ void request_load(int column, int row, int batch) {
    if (row == row_in_flight_) return;
    wait_load();
    start_load(column, row, batch);
  }

 private:
  Mbarrier& barrier_;
  const u32 byte_count_;
  const Issue issue_;
  u32 phase_ = 0;
  int row_in_flight_ = -1;
};

template <bool kEnabled, class Issue>
__device__ inline BoxLoader<kEnabled, Issue> make_box_loader(Mbarrier& barrier, u32 byte_count, Issue issue) {
  return {barrier, byte_count, issue};
}
