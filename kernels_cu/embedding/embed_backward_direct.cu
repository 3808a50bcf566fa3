// The embedding's backward pass for few tokens, in one launch and with no sort.
//
// blockIdx.x selects a token, and blockIdx.y a column group of kThreads vectors. The block scans all keys for the
// tokens that match its own. The blocks of the first 2^n matches each take one slice of the column group, which
// balances frequent keys against rare ones. A block's 2^n thread rows take the matches round-robin, and a fixed
// reduction tree adds the thread rows. Blocks past the last token each sum one position across the batch.
//
// Variant: as in embed_backward.cuh.
#include "embedding/embed_backward.cuh"
#include "embedding/table_keys.cuh"

constexpr int kThreads = 128;
constexpr int kMaxTokens = 4096;
constexpr int kWarps = kThreads / 32;
constexpr u32 kMaxSlices = kThreads / 2;
constexpr int kKeysInFlight = 4;
constexpr int kRowsInFlight = 4;
// Limits full-width vectors to 64 registers. Narrower ones use fewer when they have no limit, which 0 selects.
constexpr int kMinBlocksPerSm = sizeof(GradientVector) == 16 ? 8 : 0;

static_assert(kThreads >= 32 && (kThreads & (kThreads - 1)) == 0, "the reduction tree halves the block");
static_assert(kMaxTokens <= 32 * kThreads, "a thread holds the matches of 32 tokens");

struct EmbedBackwardDirectParameters {
  Gradient grad;
  TableKeys keys;
  u64* status;
  u32 token_count;               // 0 if there is no `table`
  GradientTable table;           // indexed by `keys`
  GradientTable position_table;  // optional; its row 0 is the position of each sequence's first token
};

// A warp scans `chunk_count` consecutive chunks of 32 tokens. Lane i gets the mask of chunk i's tokens that have `key`.
__device__ inline u32 find_matches(const TableKeys& table_keys, i64 key, u32 sequence_length, u32 token_count, u32 warp,
                                   u32 chunk_count) {
  const u32 lane = get_lane_index();
  const auto get_token = [&](u32 chunk) { return 32 * (warp * chunk_count + chunk) + lane; };
  u32 match_mask = 0;
  for (u32 first_chunk = 0; first_chunk < chunk_count; first_chunk += kKeysInFlight) {
    u32 tokens[kKeysInFlight];
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) tokens[i] = min(get_token(first_chunk + i), token_count - 1);
    i64 keys[kKeysInFlight];
    table_keys.load_all(keys, tokens, sequence_length);
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const u32 mask = __ballot_sync(kFullMask, keys[i] == key && get_token(first_chunk + i) < token_count);
      if (lane == first_chunk + i && lane < chunk_count) match_mask = mask;
    }
  }
  return match_mask;
}

// Adds the accumulators of all thread rows, each `row_width` threads wide, into those of the first.
__device__ inline void reduce_thread_rows(Accumulators<VECTOR_SIZE>& accumulators, u32 row_width) {
  __shared__ float partial_sums[VECTOR_SIZE][kThreads];
  for (u32 half = kThreads / 2; half >= row_width; half /= 2) {
    if (half <= threadIdx.x && threadIdx.x < 2 * half) {
#pragma unroll
      for (int i = 0; i < VECTOR_SIZE; ++i) partial_sums[i][threadIdx.x] = accumulators.value[i];
    }
    __syncthreads();
    if (threadIdx.x < half) {
#pragma unroll
      for (int i = 0; i < VECTOR_SIZE; ++i) accumulators.value[i] += partial_sums[i][threadIdx.x + half];
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    embed_backward_direct(const __grid_constant__ EmbedBackwardDirectParameters parameters) {
  __shared__ u16 matching_tokens[kMaxTokens];
  __shared__ u32 warp_match_counts[kWarps];
  __shared__ u32 token_rank;  // the index of the block's token in matching_tokens
  const Gradient& grad = parameters.grad;
  const TableKeys keys = parameters.keys;
  const u32 token_count = parameters.token_count;
  const u32 lane = get_lane_index(), warp = get_warp_index(), token = blockIdx.x;
  wait_grid_dependency();
  launch_dependents();
  if (token >= token_count) {
    const u32 channel = VECTOR_SIZE * (blockIdx.y * kThreads + threadIdx.x);
    if (channel < grad.channel_count) add_across_batch(grad, parameters.position_table, token - token_count, channel);
    return;
  }

  const i64 key = keys.load(token / grad.sequence_length, token % grad.sequence_length);
  const u32 chunk_count = (token_count + kThreads - 1) / kThreads;
  const u32 lane_first_token = 32 * (warp * chunk_count + lane);
  u32 match_mask = find_matches(keys, key, grad.sequence_length, token_count, warp, chunk_count);
  if (keys.check_key(key, parameters.status) == keys.row_count) return;

  // Compacts the matches into matching_tokens, in token order.
  u32 rank = warp_inclusive_sum(__popc(match_mask));
  if (lane == 31) warp_match_counts[warp] = rank;
  __syncthreads();
  rank -= __popc(match_mask);
  u32 match_count = 0;
#pragma unroll
  for (int other_warp = 0; other_warp < kWarps; ++other_warp) {
    rank += other_warp < warp ? warp_match_counts[other_warp] : 0;
    match_count += warp_match_counts[other_warp];
  }
  for (; match_mask; match_mask &= match_mask - 1) {
    const u32 matching_token = lane_first_token + __ffs(match_mask) - 1;
    matching_tokens[rank] = matching_token;
    if (matching_token == token) token_rank = rank;
    ++rank;
  }
  __syncthreads();

  const u32 slice_bits = 31 - __clz(min(match_count, kMaxSlices));
  const u32 slice_count = 1 << slice_bits;
  const u32 slice_width = kThreads >> slice_bits;
  if (token_rank >= slice_count) return;
  const u32 thread_row = threadIdx.x * slice_count / kThreads;
  const u32 thread_column = threadIdx.x & (slice_width - 1);
  const u32 channel = VECTOR_SIZE * (blockIdx.y * kThreads + token_rank * slice_width + thread_column);
  TABLE_DTYPE::Bits* const target = parameters.table.data + key * parameters.table.row_stride + channel;
  TableVector old_values;
  Accumulators<VECTOR_SIZE> accumulators;
  if (channel < grad.channel_count) {
    if (thread_row == 0) old_values = TableVector::load(target);
    const u32 row_count = (match_count - thread_row + slice_count - 1) >> slice_bits;
    accumulators.add_rows<DTYPE, kRowsInFlight>(
        row_count, [&](int i) { return grad.get_row(matching_tokens[thread_row + i * slice_count]) + channel; });
  }
  reduce_thread_rows(accumulators, slice_width);
  if (thread_row == 0 && channel < grad.channel_count) store_total(target, old_values, accumulators);
}
