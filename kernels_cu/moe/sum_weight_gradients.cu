// Adds the partial sums of activation_backward.cu into the gradients of the routing weights.
//
// A thread processes one slot. It adds the partial sums of the slot's destination in the order of the column tiles.
//
// Variant: THREADS.
#include "moe/slots.cuh"

struct WeightGradientParameters {
  const u32* partial_sums;  // float32 [column tile, padded row]
  int column_tile_count;
  Destinations destinations;
  u32 slot_count;  // of all tokens
  FloatOutput grad_weights;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_weight_gradients(const __grid_constant__ WeightGradientParameters parameters) {
  constexpr int kLoadsInFlight = 16;
  const Destinations& destinations = parameters.destinations;
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  const u32 token = index / destinations.top_k;
  const u32 slot = index % destinations.top_k;
  wait_grid_dependency();
  launch_dependents();
  if (index >= parameters.slot_count) return;

  const int destination = destinations.load(token, slot);
  const auto get_address = [&](i64 tile) {
    return parameters.partial_sums + tile * destinations.row_count + destination;
  };
  Accumulators<1> sum;
  if (destinations.is_row(destination)) sum.add_rows<F32, kLoadsInFlight>(parameters.column_tile_count, get_address);
  destinations.report_if_invalid(destination);
  store_weight_gradient(parameters.grad_weights, destinations, token, slot, destination, sum.value[0]);
}
