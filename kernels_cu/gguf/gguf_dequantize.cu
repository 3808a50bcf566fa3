// Dequantizes rows of a packed weight to the fp32 values that ggml computes, and rounds those once.
//
// A warp writes 512 columns of one output row: blockIdx.x and the warp index select the row, and blockIdx.y strides
// over the columns. Four lanes decode a chunk, and shared memory regroups the values so that the stores coalesce.
//
// Variant: DTYPE, FORMAT, VECTOR_SIZE (elements per store), THREADS.
#include "common/status.cuh"
#include "common/vector.cuh"
#include "gguf/gguf_packed.cuh"

constexpr int kWarps = THREADS / 32;
constexpr int kChunksPerWarp = 8;
constexpr int kPitch = kChunkColumns + 8;  // the padding avoids bank conflicts

static_assert(THREADS % 32 == 0, "THREADS must be a multiple of the warp size");
static_assert(kChunksPerWarp * 4 == 32, "four lanes decode each chunk");
static_assert(16 % (VECTOR_SIZE * sizeof(DTYPE::Bits)) == 0, "a vector's bytes must divide 16");

struct GgufDequantizeParameters {
  const u8* packed;
  int row_count;
  int column_count;
  int chunks_per_row_tile;
  const void* row_indices;  // if null, output row i is row i
  int index_bytes;
  int out_row_count;
  DTYPE::Bits* out;
  i64 out_stride;
  u64* status;
  u32 fault;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    gguf_dequantize(const __grid_constant__ GgufDequantizeParameters parameters) {
  using Fragment = WeightFragment<FORMAT>;
  using OutVector = Vector<DTYPE, VECTOR_SIZE>;
  __shared__ __align__(16) DTYPE::Bits values[kWarps][kChunksPerWarp][kPitch];
  wait_grid_dependency();
  launch_dependents();
  const int lane = get_lane_index();
  const int warp = get_warp_index();
  const int out_row = blockIdx.x * kWarps + warp;
  if (out_row >= parameters.out_row_count) return;
  const i64 row =
      parameters.row_indices ? load_index(parameters.row_indices, parameters.index_bytes, out_row) : out_row;
  const bool is_valid_row = 0 <= row && row < parameters.row_count;
  if (!is_valid_row && lane == 0) report_fault(parameters.status, parameters.fault, row);

  DTYPE::Bits* const out_row_data = parameters.out + out_row * parameters.out_stride;
  const int column_count = parameters.column_count;
  const int chunk_count = parameters.chunks_per_row_tile;
  for (int first_chunk = blockIdx.y * kChunksPerWarp; first_chunk < chunk_count;
       first_chunk += gridDim.y * kChunksPerWarp) {
    const int chunk = first_chunk + lane / 4;
    const int quad_lane = lane % 4;
    if (is_valid_row && chunk < chunk_count) {
      const i64 packed_chunk = row / kRowTileRows * chunk_count + chunk;
      const Fragment fragment = Fragment::load(parameters.packed + Fragment::get_chunk_offset(packed_chunk),
                                               parameters.packed + Fragment::get_header_offset(packed_chunk),
                                               row % kRowTileRows / 2 * 4 + quad_lane);
#pragma unroll
      for (int pair = 0; pair < kPairsPerLane; pair += 2) {
        const auto get_weight = [&](int i) {
          return row % 2 ? fragment.get_weight(pair + 1, i) : fragment.get_weight(pair, i);
        };
        Vector<DTYPE, 2>::round_to_vector({get_weight(0), get_weight(1)})
            .store(&values[warp][lane / 4][4 * pair + 2 * quad_lane]);
      }
    }
    __syncwarp();
    const int first_column = first_chunk * kChunkColumns;
    const int warp_column_count = min(kChunksPerWarp * kChunkColumns, column_count - first_column);
    for (int i = VECTOR_SIZE * lane; i < warp_column_count; i += 32 * VECTOR_SIZE) {
      const OutVector vector =
          is_valid_row ? OutVector::load(&values[warp][i / kChunkColumns][i % kChunkColumns]) : OutVector::make_nan();
      vector.store(out_row_data + first_column + i);
    }
    __syncwarp();
  }
}
