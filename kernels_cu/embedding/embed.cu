// out[b, t] = wte[ids[b, t]] + wpe[position of token t in sequence b]
//
// blockIdx.y selects a column group, and threadIdx.x a vector in it. All tokens pass through one column group before
// the next, so that a repeated id hits L2. The [batch, seq] tokens are split along one axis into TOKENS_PER_THREAD
// partitions. blockIdx.x and threadIdx.y select an index in a partition, and a thread takes that token of each.
//
// Variant: DTYPE, VECTOR_SIZE, TOKENS_PER_THREAD, THREADS, ID_BYTES, HAS_STARTS (an array has each sequence's start).
#include "common/vector.cuh"
#include "embedding/table_keys.cuh"

constexpr int kThreadsPerSm = 2048;

static_assert(VECTOR_SIZE * sizeof(DTYPE::Bits) <= 16, "a vector is one memory access");
static_assert(ID_BYTES == 4 || ID_BYTES == 8);
static_assert(TOKENS_PER_THREAD >= 1 && kThreadsPerSm % THREADS == 0);

using RowVector = Vector<DTYPE, VECTOR_SIZE>;

struct EmbeddingTable {
  const DTYPE::Bits* data;
  i64 row_stride;
};

struct EmbedParameters {
  TableKeys ids;
  TableKeys positions;
  u64* status;
  u32 batch_size;
  u32 sequence_length;
  u32 channel_count;
  u32 partition_batch_size;
  u32 partition_sequence_length;
  EmbeddingTable wte;
  EmbeddingTable wpe;  // optional
  DTYPE::Bits* out;
  i64 out_sequence_stride;
  i64 out_token_stride;
};

// A thread moves so few bytes that instruction count matters, so fields that the variant fixes become constants.
__device__ inline TableKeys specialize_ids(TableKeys ids) {
  ids.value_bytes = ID_BYTES;
  ids.is_position = false;
  return ids;
}

__device__ inline TableKeys specialize_positions(TableKeys positions) {
  if constexpr (!HAS_STARTS) positions.values = nullptr;
  positions.sequence_stride = 1;
  positions.is_position = true;
  return positions;
}

// Loads the vector at `channel` of each key's row. An invalid key is reported, and gives NaNs.
__device__ inline void load_rows(RowVector (&rows)[TOKENS_PER_THREAD], const i64 (&keys)[TOKENS_PER_THREAD],
                                 const TableKeys& table_keys, const EmbeddingTable& table, u32 channel, u64* status) {
  bool all_valid = true;
#pragma unroll
  for (int i = 0; i < TOKENS_PER_THREAD; ++i) all_valid &= table_keys.is_valid(keys[i]);
  const auto load_row = [&](int i) {
    return RowVector::load(table.data + static_cast<u32>(keys[i]) * table.row_stride + channel);
  };
  if (all_valid) {
#pragma unroll
    for (int i = 0; i < TOKENS_PER_THREAD; ++i) rows[i] = load_row(i);
  } else {
#pragma unroll
    for (int i = 0; i < TOKENS_PER_THREAD; ++i)
      rows[i] = table_keys.check_key(keys[i], status) < table_keys.row_count ? load_row(i) : RowVector::make_nan();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, kThreadsPerSm / THREADS)
    embed(const __grid_constant__ EmbedParameters parameters) {
  const TableKeys id_keys = specialize_ids(parameters.ids);
  const TableKeys position_keys = specialize_positions(parameters.positions);
  // Copies: with loads inside load_rows' branches, the compiler duplicates the address arithmetic, and spills.
  const EmbeddingTable wte = parameters.wte, wpe = parameters.wpe;
  const u32 channel = VECTOR_SIZE * (blockIdx.y * blockDim.x + threadIdx.x);
  const u32 index = blockIdx.x * blockDim.y + threadIdx.y;
  const u32 partition_length = parameters.partition_sequence_length;
  const bool splits_batch = partition_length == parameters.sequence_length;
  u32 sequences[TOKENS_PER_THREAD] = {index / partition_length};
  u32 tokens[TOKENS_PER_THREAD] = {index % partition_length};
#pragma unroll
  for (int i = 1; i < TOKENS_PER_THREAD; ++i) {
    sequences[i] = sequences[0] + i * (splits_batch ? parameters.partition_batch_size : 0);
    tokens[i] = tokens[0] + i * (splits_batch ? 0 : partition_length);
    // Out of range, storing the first token twice is cheaper than a branch.
    if (sequences[i] >= parameters.batch_size || tokens[i] >= parameters.sequence_length) {
      sequences[i] = sequences[0];
      tokens[i] = tokens[0];
    }
  }
  wait_grid_dependency();
  launch_dependents();
  if ((channel >= parameters.channel_count) | (sequences[0] >= parameters.partition_batch_size)) return;

  i64 ids[TOKENS_PER_THREAD], positions[TOKENS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < TOKENS_PER_THREAD; ++i) {
    ids[i] = id_keys.load_value(sequences[i], tokens[i]);
    positions[i] = position_keys.load(sequences[i], tokens[i]);
  }
  const bool has_wpe = wpe.data != nullptr;
  RowVector rows[TOKENS_PER_THREAD], position_rows[TOKENS_PER_THREAD];
  if (has_wpe) load_rows(position_rows, positions, position_keys, wpe, channel, parameters.status);
  load_rows(rows, ids, id_keys, wte, channel, parameters.status);
#pragma unroll
  for (int i = 0; i < TOKENS_PER_THREAD; ++i) {
#pragma unroll
    for (int word = 0; has_wpe && word < RowVector::kWords; ++word)
      rows[i].words()[word] = DTYPE::add(rows[i].words()[word], position_rows[i].words()[word]);
    rows[i].store_streaming(parameters.out + sequences[i] * parameters.out_sequence_stride +
                            tokens[i] * parameters.out_token_stride + channel);
  }
}
