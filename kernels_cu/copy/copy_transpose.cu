// Copies between layouts whose innermost axes differ: the columns are that of `out`, and the rows that of `source`.
//
// A block loads a square tile into shared memory, with consecutive threads along the rows, and stores it with
// consecutive threads along the columns. Each side uses vectors if its layout and the extent of the tile allow them.
//
// Variant: SOURCE_BYTES, OUT_BYTES.
#include "copy/copy_elements.cuh"

constexpr int kTileSize = 64;
// A pitch of an odd number of words (or of 8-byte elements) spreads a column over the banks.
constexpr int kTilePitch = kTileSize + (SOURCE_BYTES < 4 ? 4 / SOURCE_BYTES : 1);

struct CopyTransposeParameters {
  const SourceBits* source;
  OutBits* out;
  int conversion;
  bool is_source_vectorized;
  bool is_out_vectorized;
  u32 column_tile_count;
  u32 row_tile_count;
  CopyAxis columns;
  CopyAxis rows;
  OuterAxes batches;
};

using SharedTile = SourceBits[kTileSize][kTilePitch];

// A thread's kItems vectors of kCount elements. Each starts at `inner` on the innermost axis.
template <int kCount>
struct ThreadMap {
  static constexpr int kVectorsPerLine = kTileSize / kCount;
  static constexpr int kOuterStep = kThreads / kVectorsPerLine;
  static constexpr int kItems = kTileSize / kOuterStep;

  int inner = threadIdx.x % kVectorsPerLine * kCount;
  int first_outer = threadIdx.x / kVectorsPerLine;
};

struct TileExtent {
  int row_count;
  int column_count;
};

template <int kCount>
__device__ inline void load_tile(const CopyTransposeParameters& parameters, const SourceBits* source, TileExtent extent,
                                 SharedTile& tile) {
  using Map = ThreadMap<kCount>;
  const auto [row, first_column] = Map();
  const i64 column_stride = parameters.columns.source_stride;
  source += row * parameters.rows.source_stride + first_column * column_stride;
  Elements<SourceBits, kCount> vectors[Map::kItems] = {};
#pragma unroll
  for (int i = 0; i < Map::kItems; ++i) {
    if (row < extent.row_count && first_column + i * Map::kOuterStep < extent.column_count)
      vectors[i] = load_elements<kCount>(source + i * Map::kOuterStep * column_stride);
  }
#pragma unroll
  for (int i = 0; i < Map::kItems; ++i) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) tile[row + j][first_column + i * Map::kOuterStep] = vectors[i].element[j];
  }
}

template <int kCount>
__device__ inline void store_tile(const CopyTransposeParameters& parameters, OutBits* out, TileExtent extent,
                                  const SharedTile& tile, int conversion) {
  using Map = ThreadMap<kCount>;
  const auto [column, first_row] = Map();
  const i64 row_stride = parameters.rows.out_stride;
  out += column * parameters.columns.out_stride + first_row * row_stride;
#pragma unroll
  for (int i = 0; i < Map::kItems; ++i) {
    const int row = first_row + i * Map::kOuterStep;
    Elements<OutBits, kCount> vector;
#pragma unroll
    for (int j = 0; j < kCount; ++j) vector.element[j] = convert_element(conversion, tile[row][column + j]);
    if (row < extent.row_count && column < extent.column_count)
      store_elements(out + i * Map::kOuterStep * row_stride, vector);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    copy_transpose(const __grid_constant__ CopyTransposeParameters parameters) {
  __shared__ alignas(16) SharedTile tile;
  const CopyAxis columns = parameters.columns;
  const CopyAxis rows = parameters.rows;
  const u32 flat_row_tile = blockIdx.x / parameters.column_tile_count;
  const i64 column = i64(blockIdx.x % parameters.column_tile_count) * kTileSize;
  const i64 row = i64(flat_row_tile % parameters.row_tile_count) * kTileSize;
  const CopyOffsets batch = parameters.batches.locate_index(flat_row_tile / parameters.row_tile_count).offsets;
  const SourceBits* source =
      parameters.source + (batch.source + row * rows.source_stride + column * columns.source_stride);
  OutBits* out = parameters.out + (batch.out + row * rows.out_stride + column * columns.out_stride);
  const TileExtent extent = {static_cast<int>(min(rows.length - row, i64(kTileSize))),
                             static_cast<int>(min(columns.length - column, i64(kTileSize)))};
  wait_grid_dependency();
  launch_dependents();

  if (parameters.is_source_vectorized && extent.row_count % kVectorSize == 0)
    load_tile<kVectorSize>(parameters, source, extent, tile);
  else
    load_tile<1>(parameters, source, extent, tile);
  __syncthreads();
  dispatch_conversion(parameters.conversion, [&](int conversion) {
    if (parameters.is_out_vectorized && extent.column_count % kVectorSize == 0)
      store_tile<kVectorSize>(parameters, out, extent, tile, conversion);
    else
      store_tile<1>(parameters, out, extent, tile, conversion);
  });
}
