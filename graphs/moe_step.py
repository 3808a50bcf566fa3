"""A whole expert layer, captured once and replayed as the routing changes: python -m graphs.moe_step"""

from typing import Any

import ml_dtypes
import numpy as np

import cudrv
from cudrv import reference
from graphs.common import check_result, compute_relative_error, create_stream, print_times

TOKEN_COUNT, TOP_K, EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE = 128, 4, 16, 512, 256
# The GPU sums in another order, so a few intermediate values round to the adjacent FP8 code.
MAX_TOKEN_ERROR = 0.03


def main() -> None:
    stream = create_stream()
    rng = np.random.default_rng(0)
    shapes = (EXPERT_COUNT, 2 * INTERMEDIATE_SIZE, HIDDEN_SIZE), (EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE)
    matrices = [(rng.standard_normal(shape) / shape[-1] ** 0.5).astype(ml_dtypes.bfloat16) for shape in shapes]
    host_gate_up, host_down = (reference.group_quantize(matrix, block="2d") for matrix in matrices)
    gate_up, down = (
        cudrv.group_quantize(cudrv.to_device(matrix, stream=stream), block="2d", stream=stream) for matrix in matrices
    )
    x = cudrv.zeros((TOKEN_COUNT, HIDDEN_SIZE), ml_dtypes.bfloat16, stream=stream)
    expert_ids = cudrv.zeros((TOKEN_COUNT, TOP_K), np.int32, stream=stream)
    routing_weights = cudrv.zeros((TOKEN_COUNT, TOP_K), np.float32, stream=stream)

    def run_step() -> Any:
        return cudrv.moe_forward(x, expert_ids, routing_weights, gate_up, down, stream=stream)

    with cudrv.capture(stream) as graph:
        y = run_step()

    for skew in (20.0, 2.0, 0.0):
        scores = rng.random((TOKEN_COUNT, EXPERT_COUNT)) + skew * rng.random(EXPERT_COUNT)
        host_ids = np.argsort(scores)[:, :TOP_K].astype(np.int32)
        host_weights = rng.dirichlet(np.ones(TOP_K), TOKEN_COUNT).astype(np.float32)
        host_x = rng.standard_normal(x.shape).astype(ml_dtypes.bfloat16)
        x.copy_from(host_x, stream=stream)
        expert_ids.copy_from(host_ids, stream=stream)
        routing_weights.copy_from(host_weights, stream=stream)
        graph.replay(stream=stream)

        expected = reference.moe_forward(host_x, host_ids, host_weights, host_gate_up, host_down)
        error = compute_relative_error(y.numpy(stream=stream), expected)
        check_result(error <= MAX_TOKEN_ERROR, f"{len(np.unique(host_ids))} experts in use, error {error:.2%}")
    print_times(run_step, graph, stream)


if __name__ == "__main__":
    main()
