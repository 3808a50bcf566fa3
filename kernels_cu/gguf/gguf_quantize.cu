// Quantizes a matrix to Q4_0, Q5_0 or Q8_0 blocks as a GGUF file stores them. A thread writes one block.
//
// The bytes equal those of cudrv/ops/gguf/block_encoding.py, so every operation is rounded separately: the intrinsics
// keep the compiler from contracting a product and a sum into an FMA.
//
// Variant: DTYPE, CODE_BITS, ALIGNED (every row starts on a 16-byte boundary), THREADS.
#include "common/numeric.cuh"

constexpr int kBlockColumns = 32;
constexpr int kZeroCode = 1 << (CODE_BITS - 1);
// A block is only 2-byte aligned. It is a float16 scale and then the codes.
constexpr int kCodeHalfwords = kBlockColumns * CODE_BITS / 16;

static_assert(CODE_BITS == 4 || CODE_BITS == 5 || CODE_BITS == 8, "the types are Q4_0, Q5_0 and Q8_0");

struct GgufQuantizeParameters {
  const DTYPE::Bits* matrix;
  i64 row_stride;
  int blocks_per_row;
  i64 block_count;
  u16* blocks;
  u32* invalid_magnitude;  // starts as 0; the largest magnitude in the blocks whose scale is not finite
};

// As integers, magnitudes keep their order, and a NaN is above infinity.
__device__ inline u32 get_magnitude_bits(float value) { return __float_as_uint(value) & 0x7FFFFFFFu; }

__device__ inline void load_block(const DTYPE::Bits* source, float (&values)[kBlockColumns]) {
  constexpr int kVectorSize = 16 / sizeof(DTYPE::Bits);
#pragma unroll
  for (int first = 0; first < kBlockColumns; first += kVectorSize) {
    const Words<4> vector = load_words<ALIGNED, 4>(source + first);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) values[first + i] = DTYPE::get(vector.word, i);
  }
}

// The first value of the largest magnitude.
__device__ inline float find_peak(const float (&values)[kBlockColumns]) {
  float peak = values[0];
#pragma unroll
  for (const float value : values)
    if (get_magnitude_bits(value) > get_magnitude_bits(peak)) peak = value;
  return peak;
}

__device__ inline u32 encode_value(float value, float reciprocal) {
  // The reciprocal of a subnormal scale can overflow. ggml's casts then give 0 on x86-64.
  if (fabsf(reciprocal) == infinity()) return 0;
  const float quotient = __fmul_rn(value, reciprocal);
  if (CODE_BITS == 8) return __float2int_rz(roundf(quotient)) & 0xFF;
  return min(__float2int_rz(__fadd_rn(quotient, kZeroCode + 0.5f)), 2 * kZeroCode - 1);
}

// Q8_0 has a byte per code. Otherwise byte i has the low nibbles of codes i and i + 16, after Q5_0's 32 top bits.
__device__ inline void insert_code(u32 code, int column, u16 (&halfwords)[kCodeHalfwords]) {
  if constexpr (CODE_BITS == 8) {
    halfwords[column / 2] |= code << (column % 2 * 8);
  } else {
    constexpr int kFirstNibbleHalfword = kCodeHalfwords - 8;
    halfwords[kFirstNibbleHalfword + column % 16 / 2] |= (code & 15) << (column % 2 * 8 + column / 16 * 4);
    if (CODE_BITS == 5) halfwords[column / 16] |= (code >> 4 & 1) << (column % 16);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gguf_quantize(const __grid_constant__ GgufQuantizeParameters parameters) {
  wait_grid_dependency();
  const i64 block = static_cast<i64>(blockIdx.x) * THREADS + threadIdx.x;
  if (block >= parameters.block_count) return;
  const i64 row = block / parameters.blocks_per_row;
  const i64 first_column = block % parameters.blocks_per_row * kBlockColumns;
  float values[kBlockColumns];
  load_block(parameters.matrix + row * parameters.row_stride + first_column, values);

  const float peak = find_peak(values);
  const float scale = CODE_BITS == 8 ? __fdiv_rn(fabsf(peak), 127.0f) : __fdiv_rn(peak, -kZeroCode);
  const float reciprocal = scale == 0.0f ? 0.0f : __frcp_rn(scale);
  u32 half_scale;
  F16::set_pair(&half_scale, 0, scale, 0.0f);
  const bool is_finite = fabsf(F16::get(&half_scale, 0)) <= F16::kMaxValue;
  if (!is_finite) atomicMax(parameters.invalid_magnitude, get_magnitude_bits(peak));

  u16 halfwords[kCodeHalfwords] = {};
#pragma unroll
  for (int column = 0; column < kBlockColumns; ++column)
    insert_code(encode_value(values[column], reciprocal), column, halfwords);

  u16* const destination = parameters.blocks + block * (1 + kCodeHalfwords);
  destination[0] = static_cast<u16>(half_scale);
#pragma unroll
  for (int i = 0; i < kCodeHalfwords; ++i) destination[1 + i] = halfwords[i];
}
