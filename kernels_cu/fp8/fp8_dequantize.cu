// Grouped FP8 block-scaling dequantization, from either direction, to row-major rows in the order of the input.
//
// As in fp8_quantize, blockIdx.y selects a tile of padded rows, a warp processes one box of WARP_ROWS x 128 at a time,
// and a lane four columns of it. A warp holds the codes in registers, decodes them to shared memory and stores the box.
//   rowwise     the warps of a grid row process the tile's boxes in row-major order, up to the last real row.
//   columnwise  a block processes 128 columns at a time. It copies their codes as whole 128-byte lines to a swizzled
//               shared tile, from which a lane reads a fragment of each of its columns.
// Tile indices past the last group map to the output's remaining rows, which become zeros.
//
// Variant: DTYPE and FP8 (types), BLOCK_2D, COLUMNWISE, WARPS, WARP_ROWS, MIN_BLOCKS,
// ALIGNED (vector access is allowed), TMA (TMA loads the rowwise codes and stores whole boxes).
#include "common/box_loader.cuh"
#include "common/numeric.cuh"
#include "fp8/fp8_layout.cuh"

using Element = DTYPE::Bits;

constexpr int kThreads = 32 * WARPS;
constexpr int kBoxBytes = WARP_ROWS * kTile * sizeof(Element);
constexpr bool kLoadsByTma = TMA && !COLUMNWISE;

static_assert(WARP_ROWS == 4 || WARP_ROWS == 8 || WARP_ROWS == 16, "a column of a box is one vector of codes");
static_assert(WARPS * WARP_ROWS == kTile || !COLUMNWISE, "the warps of a columnwise block cover one tile");
static_assert(ALIGNED || !TMA);

struct DequantizeParameters {
  TensorMap y_map;
  TensorMap codes_map;
  Groups groups;
  int column_count;
  int speculative_tile_count;  // blocks with a lower blockIdx.y start a load before the group lookup
  Element* y;
  i64 batch_stride;
  i64 row_stride;
  const u8* codes;
  const float* scales;
};

// Dynamic shared memory. It first holds the codes, and then the warps' output boxes.
extern __shared__ __align__(128) u8 staging[];

// In 1D, lane r holds the scale of row r.
__device__ inline void decode_rowwise(const u32 (&codes)[WARP_ROWS], float scale, Quad<DTYPE>* box) {
#pragma unroll
  for (int r = 0; r < WARP_ROWS; ++r) {
    const float row_scale = BLOCK_2D ? scale : __shfl_sync(kFullMask, scale, r);
    const auto decode = [&](int c) { return decode_byte<FP8>(codes[r], c) * row_scale; };
    box[32 * r + get_lane_index()] = round_quad<DTYPE>({decode(0), decode(1), decode(2), decode(3)});
  }
}

__device__ inline void decode_columnwise(const u8* codes, const float* scales, const TileOffsets& offsets,
                                         int first_row, Quad<DTYPE>* box) {
  // Eight threads copy a column, one 16-byte chunk each.
  constexpr int kColumnsPerPass = kThreads / 8;
  constexpr int kPassCount = kTile / kColumnsPerPass;
  const int lane = get_lane_index();
  const int chunk = threadIdx.x % 8;
  const int first_column = threadIdx.x / 8;

  const i64 pitch = offsets.padded_group_size();
  codes += offsets.columnwise_codes() + first_column * pitch + 16 * chunk;
  const int end_column = 16 * chunk < offsets.tile.row_count ? offsets.column_count - offsets.column() : 0;
  Words<4> chunks[kPassCount] = {};
#pragma unroll
  for (int pass = 0; pass < kPassCount; ++pass) {
    if (first_column + pass * kColumnsPerPass < end_column) chunks[pass] = load_words<ALIGNED, 4>(codes);
    codes += kColumnsPerPass * pitch;
  }
  Words<4> column_scales = {};
  if constexpr (BLOCK_2D) {
    const u32 scale = __float_as_uint(scales[offsets.columnwise_scale_2d()]);
    column_scales = {scale, scale, scale, scale};
  } else if (offsets.column() + 4 * lane < offsets.column_count) {
    const u32* tile_scales = reinterpret_cast<const u32*>(scales + offsets.columnwise_scales_1d());
    column_scales = load_words<ALIGNED, 4>(tile_scales + 4 * lane);
  }
  u8* const target = staging + get_transposed_offset(first_column, 16 * chunk);
#pragma unroll
  for (int pass = 0; pass < kPassCount; ++pass)
    store_words<true>(target + pass * kColumnsPerPass * kTile, chunks[pass]);
  __syncthreads();

  Words<WARP_ROWS / 4> fragments[4];
#pragma unroll
  for (int c = 0; c < 4; ++c)
    fragments[c] = load_words<true, WARP_ROWS / 4>(staging + get_transposed_offset(4 * lane, first_row) + c * kTile);
  __syncthreads();
  if (first_row >= offsets.tile.row_count) return;
#pragma unroll
  for (int r = 0; r < WARP_ROWS; ++r) {
    const auto decode = [&](int c) {
      return decode_byte<FP8>(fragments[c].word[r / 4], r % 4) * F32::get(column_scales.word, c);
    };
    box[32 * r + lane] = round_quad<DTYPE>({decode(0), decode(1), decode(2), decode(3)});
  }
}

// Loads this lane's four codes of each row of a box. With TMA, they pass through `box`.
template <class Loader>
__device__ inline void load_rowwise_codes(u32 (&words)[WARP_ROWS], const u8* codes, const TileOffsets& offsets,
                                          int first_row, Loader& loader, const Quad<DTYPE>* box) {
  const int lane = get_lane_index();
  if constexpr (TMA) {
    loader.request_load(offsets.column(), offsets.row() + first_row, 0);
    loader.wait_load();
#pragma unroll
    for (int r = 0; r < WARP_ROWS; ++r) words[r] = reinterpret_cast<const u32*>(box)[32 * r + lane];
    __syncwarp();
  } else {
    codes += offsets.rowwise_codes() + static_cast<i64>(first_row) * offsets.column_count + 4 * lane;
#pragma unroll
    for (int r = 0; r < WARP_ROWS; ++r) {
      if (offsets.column() + 4 * lane < offsets.column_count) words[r] = load_words<ALIGNED, 1>(codes).word[0];
      codes += offsets.column_count;
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, MIN_BLOCKS)
    fp8_dequantize(const __grid_constant__ DequantizeParameters parameters) {
  __shared__ Tile tile;
  __shared__ Mbarrier barriers[WARPS];
  const Groups groups = parameters.groups.fold_tile_height<COLUMNWISE || BLOCK_2D>();
  const int tile_height = groups.tile_height();
  const int column_count = parameters.column_count;
  const int lane = get_lane_index();
  const int warp = get_warp_index();
  Quad<DTYPE>* const box = reinterpret_cast<Quad<DTYPE>*>(staging + warp * kBoxBytes);
  const u32 column_tile_count = count_column_tiles(column_count);
  const u32 first_box_index = blockIdx.x * WARPS + warp;
  const auto get_column_tile = [&](u32 box_index) -> int {
    return COLUMNWISE ? box_index / WARPS : box_index % column_tile_count;
  };
  const auto get_first_row = [&](u32 box_index) -> int {
    return WARP_ROWS * (COLUMNWISE ? warp : box_index / column_tile_count);
  };

  if (TMA && threadIdx.x == 0) prefetch_tensor_map(parameters.y_map);
  const auto issue_load = [&](int column, int row, int, Mbarrier& barrier) {
    tma_load(box, parameters.codes_map, column, row, 0, barrier);
  };
  auto loader = make_box_loader<kLoadsByTma>(barriers[warp], WARP_ROWS * kTile, issue_load);
  if (kLoadsByTma && threadIdx.x == 0) prefetch_tensor_map(parameters.codes_map);
  wait_grid_dependency();
  launch_dependents();
  // No other work hides the first wave's group lookup, so it loads its codes speculatively.
  if (TMA && blockIdx.y < parameters.speculative_tile_count) {
    const int column = get_column_tile(first_box_index) * kTile;
    if constexpr (COLUMNWISE) {
      const u8* codes = parameters.codes + (static_cast<i64>(blockIdx.y) * column_count + column) * kTile;
      if (threadIdx.x == 0) prefetch_to_l2(codes, min(kTile, column_count - column) * kTile);
    } else {
      loader.start_load(column, blockIdx.y * tile_height + get_first_row(first_box_index), 0);
    }
  }

#pragma unroll 1
  for (int tile_index = blockIdx.y;; tile_index += gridDim.y) {
    if (warp == 0) {
      const Tile lookup = find_tile(groups, tile_index);
      if (lane == 0) tile = lookup;
    }
    __syncthreads();

    const int used_tile_count = tile.is_valid ? tile.total_tiles : 0;
    const int used_row_count = !tile.is_valid           ? 0
                               : groups.input_is_padded ? used_tile_count * tile_height
                                                        : tile.total_rows;
    const bool is_used = tile_index < used_tile_count;
    const int output_row = is_used ? tile.input_row : used_row_count + (tile_index - used_tile_count) * tile_height;
    const int output_row_count = !is_used                 ? min(groups.input_row_count - output_row, tile_height)
                                 : groups.input_is_padded ? tile_height
                                                          : tile.row_count;
    const auto is_in_tile = [&](u32 box_index) {
      return COLUMNWISE ? box_index / WARPS < column_tile_count : get_first_row(box_index) < output_row_count;
    };

#pragma unroll 1
    for (u32 box_index = first_box_index; is_in_tile(box_index); box_index += gridDim.x * WARPS) {
      if (COLUMNWISE && box_index != first_box_index) __syncthreads();
      const TileOffsets offsets = {groups, tile, column_count, get_column_tile(box_index)};
      const int first_row = get_first_row(box_index);
      const int column = offsets.column() + 4 * lane;
      const int real_row_count = is_used ? max(tile.row_count - first_row, 0) : 0;
      if constexpr (COLUMNWISE) {
        if (is_used) decode_columnwise(parameters.codes, parameters.scales, offsets, first_row, box);
      } else if (real_row_count > 0) {
        const i64 scale_offset =
            BLOCK_2D ? offsets.rowwise_scale_2d() : offsets.rowwise_scales_1d() + first_row + lane % WARP_ROWS;
        const float scale = parameters.scales[scale_offset];
        u32 words[WARP_ROWS] = {};
        load_rowwise_codes(words, parameters.codes, offsets, first_row, loader, box);
        decode_rowwise(words, scale, box);
      }

      // TMA cannot store the box in which a group ends: it would overwrite rows of the next group.
      if (!TMA || real_row_count < WARP_ROWS) {
        const float fill = tile.is_valid ? 0.0f : __uint_as_float(kNanBits);
        const int row_count = column < column_count ? min(output_row_count - first_row, WARP_ROWS) : 0;
        Element* target = parameters.y + (is_used ? tile.batch : 0) * parameters.batch_stride +
                          (output_row + first_row) * parameters.row_stride + column;
#pragma unroll 2
        for (int r = 0; r < row_count; ++r) {
          store_words<ALIGNED>(target,
                               r < real_row_count ? box[32 * r + lane] : round_quad<DTYPE>({fill, fill, fill, fill}));
          target += parameters.row_stride;
        }
        if constexpr (TMA) fence_async_proxy();
      } else {
        warp_tma_store(parameters.y_map, offsets.column(), output_row + first_row, tile.batch, box);
        if (lane == 0) tma_store_wait();
      }
    }
    loader.wait_load();

    const u32 end_tile_index = used_tile_count + groups.count_tiles(groups.input_row_count - used_row_count);
    if (tile_index + gridDim.y >= end_tile_index) break;
    __syncthreads();
  }
  if (!tile.is_valid && blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) report_invalid_sizes(groups);
}
