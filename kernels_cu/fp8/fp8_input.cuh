// The input stages of fp8_quantize.cu, which load a warp's box of values into its registers.
//
// Rows come from x in order or through `gather`. An activation is computed in fp32 from the same columns of up to
// three parts: gate and up, which are the halves of x, and for the backward pass the incoming gradient.
#pragma once
#include "common/activation.cuh"
#include "common/float_array.cuh"
#include "fp8/fp8_layout.cuh"

enum ActivationPass { kNoActivation, kForward, kBackward };
// kUp is first because only a load's first tile reads it, so the codes can be staged over it.
enum Part { kUp, kGate, kGrad };

constexpr bool kHasActivation = ACTIVATION != kNoActivation;
constexpr bool kIsBackward = ACTIVATION == kBackward;
constexpr int kPartCount = 1 + kHasActivation + kIsBackward;

template <bool kIsActivated>
struct ValueType {
  using Type = DTYPE;
};
template <>
struct ValueType<true> {
  using Type = F32;
};

// The type of the values that are quantized.
using Value = ValueType<kHasActivation>::Type;
using Element = DTYPE::Bits;
using Rows = Quad<Value>[WARP_ROWS];

constexpr int kBoxBytes = WARP_ROWS * kTile * sizeof(Element);
// NaN in every element type.
constexpr u32 kNanWord = 0x7FFF7FFFu;

// Dynamic shared memory. With TMA it first holds the input, one box per part and warp, and then the codes.
extern __shared__ __align__(128) u8 staging[];

__device__ inline u8* get_input_box(int warp, int part) { return staging + (part * WARPS + warp) * kBoxBytes; }

// In the backward pass, `is_gate` selects the gradient of gate and not that of up.
template <bool kIsPlain>
__device__ inline float compute_activation(const GatedActivation& activation, float gate, float up, float grad,
                                           bool is_gate) {
  if (!kIsBackward) return activation.compute<kIsPlain>(gate, up);
  const float gate_gradient = activation.compute_gate_gradient<kIsPlain>(gate, up, grad);
  const float up_gradient = activation.compute_up_gradient<kIsPlain>(gate, up, grad);
  return is_gate ? gate_gradient : up_gradient;
}

template <bool kIsPlain, class GetQuad>
__device__ inline void compute_activation_rows(Rows& rows, const GatedActivation& activation, float lane_weight,
                                               bool is_gate, GetQuad get_quad) {
#pragma unroll
  for (int r = 0; r < WARP_ROWS; ++r) {
    const float weight = __shfl_sync(kFullMask, lane_weight, r);
    const Quad<DTYPE> gate = get_quad(kGate, r);
    const Quad<DTYPE> up = get_quad(kUp, r);
    const Quad<DTYPE> grad = kIsBackward ? get_quad(kGrad, r) : Quad<DTYPE>{};
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float value = compute_activation<kIsPlain>(activation, DTYPE::get(gate.word, c), DTYPE::get(up.word, c),
                                                       DTYPE::get(grad.word, c), is_gate);
      rows[r].word[c] = __float_as_uint(value * weight);
    }
  }
}

// get_quad(part, r) returns this lane's columns of row r. Lane r holds the weight of row r.
template <class GetQuad>
__device__ inline void compute_rows(Rows& rows, const GatedActivation& activation, float lane_weight, bool is_gate,
                                    GetQuad get_quad) {
  if constexpr (!kHasActivation) {
#pragma unroll
    for (int r = 0; r < WARP_ROWS; ++r) rows[r] = get_quad(kUp, r);
  } else if (activation.is_plain) {
    compute_activation_rows<true>(rows, activation, lane_weight, is_gate, get_quad);
  } else {
    compute_activation_rows<false>(rows, activation, lane_weight, is_gate, get_quad);
  }
}

// Writes zero over each element of the warp's box of grad whose up value is clamped. Lanes access their own columns.
__device__ inline void clear_clamped_gradients(const GatedActivation& activation, int warp) {
  const auto* up_box = reinterpret_cast<const Quad<DTYPE>*>(get_input_box(warp, kUp));
  auto* grad_box = reinterpret_cast<Element*>(get_input_box(warp, kGrad));
#pragma unroll 2
  for (int r = 0; r < WARP_ROWS; ++r) {
    const int quad_index = r * 32 + get_lane_index();
    const Quad<DTYPE> up = up_box[quad_index];
#pragma unroll
    for (int c = 0; c < 4; ++c)
      if (activation.is_up_clamped(DTYPE::get(up.word, c))) grad_box[4 * quad_index + c] = 0;
  }
}

// The column of `part` from which the result's `column` is computed.
__device__ inline int get_source_column(int part, int column, int column_count) {
  if (!kHasActivation) return column;
  const int part_width = kIsBackward ? column_count / 2 : column_count;
  return column - (column >= part_width ? part_width : 0) + (part == kUp ? part_width : 0);
}

struct Gather {
  const void* indices;  // null without a gather
  int index_bytes;
  int source_row_count;
  u32 invalid_index_fault;
};

struct Input {
  const Element* x;
  i64 batch_stride;
  i64 row_stride;
  Gather gather;
  FloatArray row_weights;
  const Element* grad;
  i64 grad_row_stride;
  GatedActivation activation;
};

// The sources of a warp's rows of one tile, for all of their columns. Lane r holds the state of row r.
struct RowSources {
  int real_row_count;  // from the warp's first row to the tile's last real row; may be negative
  int first_row;
  int lane_row;  // in x, or -1 for padding and for an invalid index
  u32 invalid_row_mask = 0;

  __device__ RowSources(const Input& input, const Tile& tile, int row_in_tile, u64* status)
      : real_row_count(tile.row_count - row_in_tile), first_row(tile.input_row + row_in_tile) {
    const bool is_real = is_lane_row_real();
    lane_row = is_real ? first_row + get_lane_index() : -1;
    const Gather& gather = input.gather;
    if (TMA || !gather.indices) return;
    const i64 source_row = is_real ? load_index(gather.indices, gather.index_bytes, lane_row) : -1;
    const bool is_invalid = is_real && static_cast<u64>(source_row) >= gather.source_row_count;
    if (is_invalid) report_fault(status, gather.invalid_index_fault, source_row);
    lane_row = is_invalid ? -1 : source_row;
    invalid_row_mask = __ballot_sync(kFullMask, is_invalid);
  }

  __device__ bool is_lane_row_real() const { return get_lane_index() < min(real_row_count, WARP_ROWS); }

  // The conversion waits for the load, so callers start the loads of the values first.
  __device__ float load_lane_weight(const Input& input) const {
    const FloatArray& weights = input.row_weights;
    if (!kHasActivation || !weights.data || !is_lane_row_real()) return 1.0f;
    return weights.to_float(weights.load_bits(first_row + get_lane_index()));
  }

  // The backward pass calls this for the gradient of gate and then for that of up. Codes overwrite up in between.
  __device__ void read_boxes(Rows& rows, const GatedActivation& activation, const TileOffsets& offsets, int warp,
                             float lane_weight, bool is_gate) const {
    // Past the last column, the forward pass's box of gate holds values of up.
    const bool has_column = ACTIVATION != kForward || offsets.column() + 4 * get_lane_index() < offsets.column_count;
    const int lane_row_count = has_column ? real_row_count : 0;
    compute_rows(rows, activation, lane_weight, is_gate, [&](int part, int r) {
      const auto* box = reinterpret_cast<const Quad<DTYPE>*>(get_input_box(warp, part));
      const bool is_overwritten = kIsBackward && part == kUp && !is_gate;
      return r < lane_row_count && !is_overwritten ? box[r * 32 + get_lane_index()] : Quad<DTYPE>{};
    });
    if (kIsBackward && is_gate && activation.limit != infinity()) clear_clamped_gradients(activation, warp);
    __syncwarp();
  }

  __device__ void read_global(Rows& rows, const Input& input, const TileOffsets& offsets) const {
    const int column = offsets.column() + 4 * get_lane_index();
    const bool is_gate = column < offsets.column_count / 2;
    Quad<DTYPE> quads[WARP_ROWS][kPartCount] = {};
#pragma unroll
    for (int r = 0; r < WARP_ROWS; ++r) {
      const int row = __shfl_sync(kFullMask, lane_row, r);
#pragma unroll
      for (int part = 0; part < kPartCount; ++part) {
        const Element* source = part == kGrad
                                    ? input.grad + (first_row + r) * input.grad_row_stride
                                    : input.x + offsets.tile.batch * input.batch_stride + row * input.row_stride;
        const bool is_needed = !kIsBackward || part != kUp || is_gate || !input.activation.is_plain;
        if (row >= 0 && column < offsets.column_count && is_needed)
          quads[r][part] =
              load_words<ALIGNED, sizeof(Element)>(source + get_source_column(part, column, offsets.column_count));
      }
    }
    const float lane_weight = load_lane_weight(input);
    compute_rows(rows, input.activation, lane_weight, is_gate, [&](int part, int r) { return quads[r][part]; });
    if (!invalid_row_mask) return;
#pragma unroll
    for (int r = 0; r < WARP_ROWS; ++r) {
#pragma unroll
      for (u32& word : rows[r].word) word = invalid_row_mask >> r & 1 ? kNanWord : word;
    }
  }
};
