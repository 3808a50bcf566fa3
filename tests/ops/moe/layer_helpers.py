"""Inputs of the expert layer, and its results without quantization."""

from typing import Any, NamedTuple

import numpy as np

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F32, I32
from tests.helpers import import_peer

GRADIENT_NAMES = "x", "routing_weights", "gate_up", "down"
# Relative L2 limits against the layer without quantization.
OUTPUT_LIMIT = 0.07
GRADIENT_LIMIT = 0.08


class LayerInputs(NamedTuple):
    """The positional arguments of the layer."""

    x: Any
    expert_ids: Any
    routing_weights: Any
    gate_up: Any
    down: Any

    def quantize_weights(self, columnwise=True, **options):
        gate_up, down = (reference.group_quantize(w, block="2d", columnwise=columnwise, **options) for w in self[3:])
        return self._replace(gate_up=gate_up, down=down)


def make_layer_inputs(
    token_count, top_k=2, expert_count=4, hidden_size=144, intermediate_size=128, *, dtype=BF16, skew=0.0, seed=0
):
    """Normal values, with float32 weights. `skew` is the spread of the experts' mean router logits."""
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal((token_count, expert_count), F32)
    expert_ids = np.argsort(-logits - skew * rng.standard_normal(expert_count))[:, :top_k].astype(I32)
    exponentials = np.exp(np.take_along_axis(logits, expert_ids, axis=1))
    return LayerInputs(
        rng.standard_normal((token_count, hidden_size), F32).astype(dtype),
        expert_ids,
        exponentials / exponentials.sum(axis=1, keepdims=True),
        rng.standard_normal((expert_count, 2 * intermediate_size, hidden_size), F32) * hidden_size**-0.5,
        rng.standard_normal((expert_count, hidden_size, intermediate_size), F32) * intermediate_size**-0.5,
    )


def make_constant_inputs(token_count, routing_weights, gate, up):
    """Each token selects every expert. Each expert's output is 128 copies of `activation(gate, up)`."""
    expert_count = len(routing_weights)
    gate_up = np.empty((expert_count, 256, 128), F32)
    gate_up[:, :128], gate_up[:, 128:] = gate / 128, up / 128
    return LayerInputs(
        np.ones((token_count, 128), F32),
        np.tile(np.arange(expert_count, dtype=I32), (token_count, 1)),
        np.tile(np.array(routing_weights, F32), (token_count, 1)),
        gate_up,
        np.full((expert_count, 128, 128), 1 / 128, F32),
    )


def compute_unquantized_output(inputs, activation="swiglu"):
    """In float64."""
    x, y = inputs.x.astype(np.float64), np.zeros(inputs.x.shape)
    for expert, (gate_up, down) in enumerate(zip(inputs.gate_up, inputs.down, strict=True)):
        tokens, slots = np.nonzero(inputs.expert_ids == expert)
        activated = reference.gated_activation(x[tokens] @ gate_up.T, activation, inputs.routing_weights[tokens, slots])
        np.add.at(y, tokens, activated @ down.T)
    return y


def compute_autograd_gradients(inputs, grad_y):
    """Those of the SwiGLU layer, by PyTorch in float32 on the CPU."""
    torch = import_peer("torch")
    leaves = [torch.tensor(getattr(inputs, name).astype(F32), requires_grad=True) for name in GRADIENT_NAMES]
    x, routing_weights, gate_up, down = leaves
    y = torch.zeros_like(x)
    for expert in range(len(down)):
        tokens, slots = map(torch.from_numpy, np.nonzero(inputs.expert_ids == expert))
        gate, up = (x[tokens] @ gate_up[expert].T).chunk(2, dim=1)
        rows = (torch.nn.functional.silu(gate) * up) @ down[expert].T
        y = y.index_add(0, tokens, rows * routing_weights[tokens, slots, None])
    gradients = torch.autograd.grad(y, leaves, torch.from_numpy(grad_y.astype(F32)))
    return cudrv.MoeGradients(*(gradient.numpy() for gradient in gradients))


def assert_l2_error_within(actual, expected, limit, what="", axis=None):
    """Bounds the relative error of the whole array, or of each vector along `axis`. Zero vectors must be exact."""
    assert actual.shape == expected.shape, what
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    errors, norms = (np.linalg.norm(each, axis=axis) for each in (actual - expected, expected))
    assert np.all(errors <= limit * norms), f"{what}: the relative error is {np.max(errors / (norms + 1e-300))}"


def make_weight_placeholders(stream, expert_count, hidden_size, intermediate_size):
    """`gate_up` and `down` of a dry run, in both directions."""
    shapes = (expert_count, 2 * intermediate_size, hidden_size), (expert_count, hidden_size, intermediate_size)
    layouts = (cudrv.group_quantize_layout(shape, block="2d", columnwise=True) for shape in shapes)
    return [cudrv.GroupQuantized.empty(layout, stream=stream) for layout in layouts]
