// The parameters of group_gemm.cu. cudrv/ops/gemm/launches.py fills them.
#pragma once
#include "common/activation.cuh"
#include "common/float_array.cuh"
#include "fp8/fp8_groups.cuh"

struct GemmOutput {
  void* data;        // may be null with an activation
  int type;          // as in FloatArray
  i64 group_stride;  // for a weight gradient
  i64 row_stride;
  int is_aligned;
  int accumulates;
};

// The activation as 1D rowwise e4m3, with one [column tile, row] matrix of scales.
struct ActivationOutput {
  GatedActivation function;
  u8* codes;
  float* scales;
};

// A group index for each row, plus `first_id`, in any order. Other values belong to no group. If the launch before has
// waited for them, the blocks count the sizes themselves, and load weights while that launch still writes the rows.
struct GroupIds {
  const void* data;  // may be null
  int id_bytes;
  int count;
  i64 first_id;
};

struct GemmParameters {
  TensorMap row_map;
  TensorMap column_map;
  const void* group_maps;   // for a weight gradient, instead of those two: see gemm_group_maps.cuh
  u32* claimed_tile_count;  // null, or at first the cluster count: see gemm_tile_sequence.cuh
  Groups groups;
  GroupIds group_ids;
  const int* matching_sizes;  // for a weight gradient, the other operand's sizes
  u32 different_sizes_fault;
  int row_count;  // of a weight gradient's matrices; otherwise each group has its size
  int column_count;
  int k_step_count;  // a weight gradient has those of each group's size instead
  const float* row_scales;
  const float* column_scales;
  int column_scale_pitch;   // of 2D scales
  int reads_weights_early;  // whether the sizes and the column operand are complete before wait_grid_dependency
  int evicts_weights;       // whether those that only one cluster reads leave L2 first
  FloatArray bias;
  i64 bias_stride;
  GemmOutput out;
  ActivationOutput activation;
};
