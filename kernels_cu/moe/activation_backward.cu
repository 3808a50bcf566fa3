// The expert layer's backward pass through its activation. One read of gate, up and grad gives, in padded order:
//   the gradients of gate and up, times the row's weight, quantized in 1D blocks        with GRADIENT
//   the activation, times the row's weight, quantized columnwise to e4m3                with COLUMNWISE
//   each row's dot product of grad and the activation, as one partial sum per column tile
//
// A work item is a 128 x 128 tile of grad. Items are indexed through a row tile's columns, and then through the row
// tiles. Each SM has one block, which processes the items blockIdx.x, blockIdx.x + gridDim.x, ... A warp has 8 rows of
// the tile and a lane 4 columns. The warp computes all of its results, and then starts the TMA loads of its next
// item, which are in flight while the block quantizes (fp8_tile.cuh).
//
// Variant: FP8 (of the gradients), GRADIENT (which needs a width that is a multiple of 128), COLUMNWISE.
#include "common/activation.cuh"
#include "common/box_loader.cuh"
#include "fp8/fp8_tile.cuh"

constexpr int kBlockWarps = 16;
constexpr int kBoxRows = 8;
constexpr int kBlockThreads = 32 * kBlockWarps;

template <class Codes, bool kHasRowwise>
struct TileConfig {
  using Value = F32;
  using Fp8 = Codes;
  static constexpr int kWarps = kBlockWarps, kWarpRows = kBoxRows;
  static constexpr bool kIs2d = false, kRowwise = kHasRowwise, kColumnwise = COLUMNWISE, kHasDbias = false;
  static constexpr bool kIsAligned = true, kStoresByTma = false;
};
using GradientQuantizer = TileQuantizer<TileConfig<FP8, true>>;
using ActivationQuantizer = TileQuantizer<TileConfig<E4m3, false>>;

struct ActivationBackwardParameters {
  TensorMap preactivation_map;
  TensorMap grad_map;
  Groups groups;
  int column_count;  // of grad
  const float* row_weights;
  GatedActivation activation;
  Outputs gradient_outputs;
  Outputs activation_outputs;
  float* partial_sums;  // [column tile, padded row]
};

// One warp's input, as [row, lane].
struct InputBoxes {
  Quad<Bf16> gate[kBoxRows][32];
  Quad<Bf16> up[kBoxRows][32];
  Quad<Bf16> grad[kBoxRows][32];
};

struct SharedStorage {
  InputBoxes boxes[kBlockWarps];
  u8 transposed_tile[kTile * kTile];
  Quad<F32> up_gradients[kBlockWarps][kBoxRows][32];  // a lane reads only what it wrote
};

constexpr int kSharedBytes = 180224;
static_assert(sizeof(SharedStorage) == kSharedBytes);
extern __shared__ __align__(128) u8 shared_memory[];

// One lane's part of a warp's results. The gradients of up are in shared memory, since registers cannot hold all three.
struct Results {
  GradientQuantizer::Rows gate_gradients;
  ActivationQuantizer::Rows activations;
  float dot_product;  // of row lane / 4
};

// Lane l gets the warp's sum of values[l / 4]. Each of the first steps halves the values that a lane holds.
__device__ inline float sum_rows_over_warp(float (&values)[kBoxRows]) {
#pragma unroll
  for (int step = 0; step < 3; ++step) {
    const int count = kBoxRows / 2 >> step;
    const int distance = 4 * count;
    const bool keeps_upper_half = get_lane_index() & distance;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float kept = keeps_upper_half ? values[i + count] : values[i];
      const float sent = keeps_upper_half ? values[i] : values[i + count];
      values[i] = kept + __shfl_xor_sync(kFullMask, sent, distance);
    }
  }
  const float pair_sum = values[0] + __shfl_xor_sync(kFullMask, values[0], 2);
  return pair_sum + __shfl_xor_sync(kFullMask, pair_sum, 1);
}

// Lane r holds the weight of row r. This lane's rows from `lane_row_count` on are read as zeros.
template <bool kIsPlain>
__device__ inline void compute_results(Results& results, const GatedActivation& activation, SharedStorage& storage,
                                       int warp, int lane_row_count, float lane_weight) {
  const InputBoxes& boxes = storage.boxes[warp];
  const int lane = get_lane_index();
  float dot_products[kBoxRows] = {};
#pragma unroll
  for (int r = 0; r < kBoxRows; ++r) {
    const float weight = __shfl_sync(kFullMask, lane_weight, r);
    const Quad<Bf16> gates = r < lane_row_count ? boxes.gate[r][lane] : Quad<Bf16>{};
    const Quad<Bf16> ups = r < lane_row_count ? boxes.up[r][lane] : Quad<Bf16>{};
    const Quad<Bf16> grads = r < lane_row_count ? boxes.grad[r][lane] : Quad<Bf16>{};
    Quad<F32> up_gradients;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float gate = Bf16::get(gates.word, c);
      const float up = Bf16::get(ups.word, c);
      const float grad = Bf16::get(grads.word, c);
      const float value = activation.compute<kIsPlain>(gate, up);
      const float gate_gradient = activation.compute_gate_gradient<kIsPlain>(gate, up, grad);
      const float up_gradient = activation.compute_up_gradient<kIsPlain>(gate, up, grad);
      results.activations[r].word[c] = __float_as_uint(value * weight);
      results.gate_gradients[r].word[c] = __float_as_uint(gate_gradient * weight);
      up_gradients.word[c] = __float_as_uint(up_gradient * weight);
      dot_products[r] = fmaf(value, grad, dot_products[r]);
    }
    if constexpr (GRADIENT) storage.up_gradients[warp][r][lane] = up_gradients;
  }
  results.dot_product = sum_rows_over_warp(dot_products);
}

__device__ inline void store_results(Results& results, const ActivationBackwardParameters& parameters,
                                     const TileOffsets& offsets, int warp, SharedStorage& storage) {
  const int first_row = warp * kBoxRows;
  const i64 sum_offset = static_cast<i64>(offsets.column_tile) * offsets.groups.row_capacity() + offsets.row();
  if (get_lane_index() % 4 == 0)
    parameters.partial_sums[sum_offset + first_row + get_lane_index() / 4] = results.dot_product;

  const CodeStaging code_staging = {storage.transposed_tile};
  if constexpr (COLUMNWISE)
    ActivationQuantizer::quantize_tile(results.activations, offsets, first_row, warp, {}, parameters.activation_outputs,
                                       nullptr, code_staging);
  if constexpr (GRADIENT) {
    const auto store_half = [&](GradientQuantizer::Rows& rows, int column_tile) {
      const TileOffsets half_offsets = {offsets.groups, offsets.tile, 2 * offsets.column_count, column_tile};
      GradientQuantizer::quantize_tile(rows, half_offsets, first_row, warp, {}, parameters.gradient_outputs, nullptr,
                                       code_staging);
    };
    store_half(results.gate_gradients, offsets.column_tile);
    GradientQuantizer::Rows up_gradients = {};
    if (first_row < offsets.tile.row_count) {
#pragma unroll
      for (int r = 0; r < kBoxRows; ++r) up_gradients[r] = storage.up_gradients[warp][r][get_lane_index()];
    }
    store_half(up_gradients, offsets.column_tile + count_column_tiles(offsets.column_count));
  }
}

// Called by one warp of each block.
__device__ inline void store_group_arrays(const Outputs& outputs, const Groups& groups) {
  for (int first_group = 32 * blockIdx.x; first_group < groups.count; first_group += 32 * gridDim.x)
    store_group_chunk(groups, first_group, outputs.group_sizes, outputs.group_starts);
}

__device__ inline void finalize_results(const ActivationBackwardParameters& parameters, const Groups& groups,
                                        const Tile& tile) {
  const int column_count = parameters.column_count;
  if constexpr (GRADIENT)
    GradientQuantizer::finalize_outputs(parameters.gradient_outputs, groups, tile, 2 * column_count);
  if constexpr (COLUMNWISE)
    ActivationQuantizer::finalize_outputs(parameters.activation_outputs, groups, tile, column_count);
  const i64 sum_count = static_cast<i64>(count_column_tiles(column_count)) * groups.row_capacity();
  if (!tile.is_valid) fill_range<kBlockThreads>(parameters.partial_sums, 0, sum_count, __uint_as_float(kNanBits));
}

// The real rows of a tile, or 0 past the last one. The shuffle tells the compiler that the warp does not diverge on it.
__device__ inline int get_real_row_count(const Tile& tile) {
  return __shfl_sync(kFullMask, tile.is_valid && tile.index < tile.total_tiles ? tile.row_count : 0, 0);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 1)
    activation_backward(const __grid_constant__ ActivationBackwardParameters parameters) {
  // The row tiles of consecutive items of this block. Each warp looks up one.
  __shared__ Tile tiles[kBlockWarps];
  __shared__ Mbarrier barriers[kBlockWarps];
  SharedStorage& storage = *reinterpret_cast<SharedStorage*>(shared_memory);
  const Groups groups = parameters.groups.fold_tile_height<true>();
  const int column_count = parameters.column_count;
  const u32 column_tile_count = count_column_tiles(column_count);
  const int lane = get_lane_index();
  const int warp = get_warp_index();
  const int first_row = warp * kBoxRows;
  InputBoxes& boxes = storage.boxes[warp];

  const auto issue_loads = [&](int column, int row, int, Mbarrier& barrier) {
    tma_load(boxes.gate, parameters.preactivation_map, column, row, barrier);
    tma_load(boxes.up, parameters.preactivation_map, column_count + column, row, barrier);
    tma_load(boxes.grad, parameters.grad_map, column, row, barrier);
  };
  auto loader = make_box_loader<true>(barriers[warp], sizeof(InputBoxes), issue_loads);
  const auto find_tiles = [&](u32 first_item) {
    const Tile tile = find_tile(groups, (first_item + warp * gridDim.x) / column_tile_count);
    if (lane == 0) tiles[warp] = tile;
    __syncthreads();
  };
  // Returns the weight of the warp's row `lane`.
  const auto start_loads = [&](u32 item, const Tile& tile) {
    const int real_row_count = get_real_row_count(tile) - first_row;
    if (real_row_count <= 0) return 0.0f;
    const int row = item / column_tile_count * kTile + first_row;
    loader.start_load(item % column_tile_count * kTile, row, 0);
    return lane < min(real_row_count, kBoxRows) ? parameters.row_weights[row + lane] : 0.0f;
  };
  wait_grid_dependency();
  launch_dependents();

  find_tiles(blockIdx.x);
  float lane_weight = start_loads(blockIdx.x, tiles[0]);
  if (GRADIENT && warp == 0) store_group_arrays(parameters.gradient_outputs, groups);
  if (COLUMNWISE && warp == 1) store_group_arrays(parameters.activation_outputs, groups);

#pragma unroll 1
  for (u32 item = blockIdx.x, lookup_index = 0; get_real_row_count(tiles[lookup_index]) > 0;
       item += gridDim.x, ++lookup_index) {
    // The next item's tile is needed too.
    if (lookup_index == kBlockWarps - 1) {
      __syncthreads();
      find_tiles(item);
      lookup_index = 0;
    }
    const TileOffsets offsets = {groups, tiles[lookup_index], column_count, static_cast<int>(item % column_tile_count)};
    const int real_row_count = get_real_row_count(offsets.tile) - first_row;
    const int lane_row_count = GRADIENT || offsets.column() + 4 * lane < column_count ? real_row_count : 0;
    loader.wait_load();
    Results results;
    if (real_row_count <= 0)
      results = {};
    else if (parameters.activation.is_plain)
      compute_results<true>(results, parameters.activation, storage, warp, lane_row_count, lane_weight);
    else
      compute_results<false>(results, parameters.activation, storage, warp, lane_row_count, lane_weight);
    fence_async_proxy();
    lane_weight = start_loads(item + gridDim.x, tiles[lookup_index + 1]);
    store_results(results, parameters, offsets, warp, storage);
    // Without this reconvergence point, ptxas treats the loop as divergent, and spills.
    __syncwarp();
  }
  finalize_results(parameters, groups, tiles[0]);
}
