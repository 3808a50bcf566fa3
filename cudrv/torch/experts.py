"""MoeExperts: the expert layer as a trainable PyTorch module."""

from typing import Any

import torch
from torch import Tensor

from cudrv.core.dtypes import FLOAT_TYPES
from cudrv.core.validation import to_count, to_dtype
from cudrv.ops.fp8.activation import ActivationLike, to_activation
from cudrv.ops.fp8.spec import COLUMN_MULTIPLE, MAX_COLUMNS
from cudrv.ops.moe.spec import MAX_EXPERTS, to_expert_offset
from cudrv.torch.layer import apply_layer
from cudrv.torch.library import needs_gradient
from cudrv.torch.weight_cache import WeightCache

PARAMETER_TYPES = torch.bfloat16, torch.float16, torch.float32


class MoeExperts(torch.nn.Module):  # type: ignore[misc]
    """The experts of a mixture-of-experts layer, whose forward and backward GEMMs run in FP8.

    The parameters are quantized when they have changed, and on every call of a CUDA graph or a compiled function.

    Args:
        num_experts: The experts of this rank, from 1 to 1024.
        hidden_size: H, a multiple of 16.
        intermediate_size: I, a multiple of 16.
        activation: "swiglu", "geglu" or a `cudrv.Activation`.
        expert_offset: As in `route`.
        device: The parameters' device.
        dtype: The parameters' type: bfloat16, float16 or float32.

    Attributes:
        gate_up: The parameter [experts, 2I, H], with the gate rows first.
        down: The parameter [experts, H, I].
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: ActivationLike = "swiglu",
        expert_offset: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        num_experts = to_count("num_experts", num_experts, MAX_EXPERTS)
        hidden_size = _to_width("hidden_size", hidden_size)
        intermediate_size = _to_width("intermediate_size", intermediate_size)
        self.activation = to_activation(activation)
        self.expert_offset = to_expert_offset(expert_offset)
        to_dtype("dtype", dtype, FLOAT_TYPES)
        options = {"device": device, "dtype": dtype}
        self.gate_up = torch.nn.Parameter(torch.empty(num_experts, 2 * intermediate_size, hidden_size, **options))
        self.down = torch.nn.Parameter(torch.empty(num_experts, hidden_size, intermediate_size, **options))
        self._gate_up_cache = WeightCache()
        self._down_cache = WeightCache()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes each expert's matrices from the distribution that `torch.nn.Linear` uses."""
        for weight in self.gate_up, self.down:
            bound = weight.shape[-1] ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        """Computes `moe_forward`, differentiable in `x`, `routing_weights` and both parameters.

        Args:
            x: [..., H] in bfloat16, float16 or float32.
            expert_ids: int32 or int64 [..., top_k], or [tokens, top_k]. An id of -1 drops that slot.
            routing_weights: Of the shape of `expert_ids`, in bfloat16, float16 or float32.

        Returns:
            A tensor of the shape and type of `x`.

        Raises:
            TypeError: A tensor is not on a GPU, or has an unsupported dtype.
            ValueError: A shape is invalid.
            InvalidInputError: As for `cudrv.moe_forward`.
        """
        for name, value in ("x", x), ("expert_ids", expert_ids), ("routing_weights", routing_weights):
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
        if expert_ids.ndim != 2 and expert_ids.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"expert_ids has shape {tuple(expert_ids.shape)}; it must be [tokens, top_k], "
                f"or have the leading dimensions of x, {tuple(x.shape[:-1])}"
            )
        if routing_weights.shape != expert_ids.shape:
            raise ValueError(
                f"routing_weights has shape {tuple(routing_weights.shape)}; "
                f"it must be that of expert_ids, {tuple(expert_ids.shape)}"
            )
        parameters = self.gate_up, self.down
        for name, parameter in zip(("gate_up", "down"), parameters, strict=True):
            if parameter.dtype not in PARAMETER_TYPES:
                raise TypeError(f"{name} is {parameter.dtype}; it must be bfloat16, float16 or float32")
        needs_columnwise = needs_gradient(x, routing_weights, *parameters)
        gate_up = self._gate_up_cache.get_quantized(parameters[0], needs_columnwise)
        down = self._down_cache.get_quantized(parameters[1], needs_columnwise)
        inputs = _to_matrix(x), _to_matrix(expert_ids), _to_matrix(routing_weights)
        y = apply_layer(*inputs, gate_up, down, self.activation, self.expert_offset, parameters)
        return y if x.ndim == 2 else y.view(x.shape)

    def clear_cache(self) -> None:
        """Frees the FP8 copies, so that the next call quantizes the parameters. Use it after an undetected write."""
        self._gate_up_cache.clear()
        self._down_cache.clear()

    def extra_repr(self) -> str:
        """The sizes and the options."""
        num_experts, hidden_size, intermediate_size = self.down.shape
        return (
            f"{num_experts}, {hidden_size}, {intermediate_size}, "
            f"activation={self.activation}, expert_offset={self.expert_offset}"
        )

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """`.to()` must leave no copy on the previous device."""
        self.clear_cache()
        return super()._apply(*arguments, **keywords)


def _to_width(name: str, value: int) -> int:
    width = to_count(name, value, MAX_COLUMNS)
    if width % COLUMN_MULTIPLE:
        raise ValueError(f"{name} is {width}; it must be a multiple of {COLUMN_MULTIPLE}")
    return width


def _to_matrix(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0) if tensor.ndim < 2 else tensor.flatten(0, -2)
