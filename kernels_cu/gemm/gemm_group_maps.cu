// Writes the tensor maps of gemm_group_maps.cuh. A block is one warp: blockIdx.x is the group, and blockIdx.y the
// operand. A map ends at the group's real size, so TMA reads zeros in place of the padding.
#include "fp8/fp8_groups.cuh"
#include "gemm/gemm_group_maps.cuh"

struct ColumnwiseOperand {
  TensorMap template_map;
  const u8* codes;
  int width;  // of the unquantized tensor
};

struct GroupMapsParameters {
  ColumnwiseOperand operands[2];
  const int* sizes;
  void* workspace;
};

extern "C" __global__ void __launch_bounds__(32)
    gemm_group_maps(const __grid_constant__ GroupMapsParameters parameters) {
  __shared__ __align__(kGroupMapsAlignment) TensorMap map;
  const ColumnwiseOperand& operand = parameters.operands[blockIdx.y];
  const int lane = get_lane_index();
  reinterpret_cast<u32*>(&map)[lane] = reinterpret_cast<const u32*>(&operand.template_map)[lane];
  wait_grid_dependency();
  launch_dependents();

  // Invalid sizes give invalid maps, which group_gemm then does not use.
  const auto pad_size = [](u32 size) { return (size + kTile - 1) / kTile * kTile; };
  const u32 size = parameters.sizes[blockIdx.x];
  u32 lane_row_count = 0;
  for (int group = lane; group < blockIdx.x; group += 32) lane_row_count += pad_size(parameters.sizes[group]);
  const i64 group_start = warp_sum(lane_row_count);
  __syncwarp();
  if (lane == 0 && size > 0)
    replace_matrix(map, operand.codes + group_start * operand.width, operand.width, size, pad_size(size));
  __syncwarp();
  GroupMaps& maps = get_group_maps(parameters.workspace, blockIdx.x);
  release_tensor_map(blockIdx.y ? maps.columns : maps.rows, map);
}
