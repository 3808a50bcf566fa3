// Copies the scales that fp8_scatter.cu computed for each token to that token's rows, with coalesced stores. Scattered
// by that kernel, four bytes at a time, they would cost a quarter as much as all the codes.
//
// A warp processes up to 32 padded rows of one tile, one per lane. blockIdx.y selects 4 * QUADS column tiles.
// If the sizes or a source row are invalid, fp8_scatter has reported that and written the affected scales.
//
// Variant: WARPS, QUADS.
#include "fp8/fp8_layout.cuh"
#include "fp8/fp8_output.cuh"

static_assert(WARPS > 0 && QUADS > 0);

struct SpreadScalesParameters {
  Groups groups;
  int column_count;
  u32 token_count;
  u32 quads_per_token;
  const int* source_rows;
  const float4* token_scales;  // [token, quads_per_token]
  float* scales;
  const float* noop;
};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    fp8_spread_scales(const __grid_constant__ SpreadScalesParameters parameters) {
  const Groups groups = parameters.groups;
  const int warp_row_count = min(groups.tile_height(), 32);
  const int first_row = (blockIdx.x * WARPS + get_warp_index()) * warp_row_count;
  const int row_in_tile = (first_row & (groups.tile_height() - 1)) + get_lane_index();

  // The routing is read before the wait: fp8_scatter does not write it, and had itself waited before this could start.
  const Tile tile = find_tile(groups, first_row >> groups.tile_height_log2);
  const bool is_real = !is_noop(parameters.noop) && tile.is_valid && tile.index < tile.total_tiles &&
                       get_lane_index() < warp_row_count && row_in_tile < tile.row_count;
  const u32 token = is_real ? parameters.source_rows[tile.input_row + row_in_tile] : 0;
  wait_grid_dependency();
  launch_dependents();
  if (!is_real || token >= parameters.token_count) return;

  const float4* token_scales = parameters.token_scales + static_cast<i64>(token) * parameters.quads_per_token;
  float4 quads[QUADS];
#pragma unroll
  for (int i = 0; i < QUADS; ++i) quads[i] = token_scales[min(blockIdx.y * QUADS + i, parameters.quads_per_token - 1)];
  const TileOffsets offsets = {groups, tile, parameters.column_count, static_cast<int>(4 * QUADS * blockIdx.y)};
  float* const target = parameters.scales + offsets.rowwise_scales_1d() + row_in_tile;
  const i64 pitch = offsets.rowwise_scale_pitch_1d();
#pragma unroll
  for (int i = 0; i < 4 * QUADS; ++i)
    if (offsets.column() + i * kTile < parameters.column_count)
      target[i * pitch] = reinterpret_cast<const float*>(quads)[i];
}
