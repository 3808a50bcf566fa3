// Copies between two strided layouts. The columns are the innermost axis of `out`; all other axes flatten to rows.
//
// threadIdx.x selects a vector of a row, and threadIdx.y a row. A thread loads up to ITEMS equally spaced vectors, and
// then stores them. In long rows they are kThreads vectors apart. Otherwise one outer axis is split into ITEMS
// segments, of which `rows` describes the first. Consecutive blocks take the same columns of consecutive rows, so
// source rows that are broadcast or interleaved hit in L2.
//
// Variant: SOURCE_BYTES, OUT_BYTES, VECTOR_SIZE (above 1, rows are aligned and have unit stride), ITEMS.
#include "copy/copy_elements.cuh"

static_assert(VECTOR_SIZE == 1 || VECTOR_SIZE == kVectorSize);

// A thread has `full_count` items, and one more if its index on the axis `split_axis` is below `remainder`.
struct ItemLayout {
  int column_step;
  int split_axis;
  int full_count;
  i64 remainder;
  CopyOffsets step;
};

struct CopyRowsParameters {
  const SourceBits* source;
  OutBits* out;
  int conversion;
  u32 row_tile_count;
  u32 tile_columns;
  i64 row_count;
  ItemLayout items;
  CopyAxis columns;
  OuterAxes rows;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    copy_rows(const __grid_constant__ CopyRowsParameters parameters) {
  const ItemLayout items = parameters.items;
  const CopyAxis columns = parameters.columns;
  const i64 row = i64(blockIdx.x % parameters.row_tile_count) * blockDim.y + threadIdx.y;
  const i64 column = i64(blockIdx.x / parameters.row_tile_count) * parameters.tile_columns + threadIdx.x * VECTOR_SIZE;
  const auto [offsets, split_index] = parameters.rows.locate_index(row, items.split_axis);
  const SourceBits* source = parameters.source + (offsets.source + column * columns.source_stride);
  OutBits* out = parameters.out + (offsets.out + column * columns.out_stride);
  const int item_count = row < parameters.row_count ? items.full_count + (split_index < items.remainder) : 0;
  const int remaining_columns = min(columns.length - column, i64(parameters.tile_columns));
  // At most 0 for an item outside the array.
  const auto count_elements = [&](int item) {
    return item < item_count ? remaining_columns - item * items.column_step : 0;
  };
  wait_grid_dependency();
  launch_dependents();

  Elements<SourceBits, VECTOR_SIZE> vectors[ITEMS] = {};
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (count_elements(i) >= VECTOR_SIZE) vectors[i] = load_elements<VECTOR_SIZE>(source + i * items.step.source);

  dispatch_conversion(parameters.conversion, [&](int conversion) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (count_elements(i) >= VECTOR_SIZE) {
        Elements<OutBits, VECTOR_SIZE> converted;
#pragma unroll
        for (int j = 0; j < VECTOR_SIZE; ++j) converted.element[j] = convert_element(conversion, vectors[i].element[j]);
        store_elements(out + i * items.step.out, converted);
      } else if constexpr (VECTOR_SIZE > 1) {
        // The partial vector at the end of a row.
#pragma unroll 1
        for (int j = 0; j < count_elements(i); ++j)
          out[i * items.step.out + j] = convert_element(conversion, source[i * items.step.source + j]);
      }
    }
  });
}
