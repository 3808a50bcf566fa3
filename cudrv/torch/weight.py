"""QuantizedWeight: a GGUF matrix as a PyTorch module."""

from __future__ import annotations

import dataclasses
from collections.abc import Buffer, Mapping
from typing import Any, SupportsIndex

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cudrv.core.array_spec import Shape, ShapeLike
from cudrv.core.validation import check_class
from cudrv.formats.gguf import GgufFile
from cudrv.ops.gguf import weight as eager
from cudrv.ops.gguf.expert_axis import to_expert_index
from cudrv.ops.gguf.weight_formats import FORMATS

# A state identifies its type by GGUF's number. Earlier states hold the code width instead: 8 is Q8_0's number too, and
# 5 is no type's.
_STATE_QUANTS = {weight_format.type_id: name for name, weight_format in FORMATS.items()} | {5: "q5_0"}


class QuantizedWeight(torch.nn.Module):  # type: ignore[misc]
    """A `cudrv.QuantizedWeight` as a module, so that `.to()`, `state_dict` and CUDA graphs treat it as a buffer.

    The class methods build it on PyTorch's current device, and synchronize the current stream.

    Args:
        weight: The weight to copy into PyTorch's memory.

    Attributes:
        packed: The buffer of repacked bytes.
        quant: The GGUF type's name in lower case, such as "q4_k".
        shape: (out_features, in_features), or (experts, out_features, in_features).
        exceeds_fp16: Whether float16 cannot hold the weights.
    """

    def __init__(self, weight: eager.QuantizedWeight) -> None:
        super().__init__()
        check_class("weight", weight, eager.QuantizedWeight)
        self.quant = weight.quant
        self.shape = weight.shape
        self.exceeds_fp16 = weight.exceeds_fp16
        # An inference tensor has no version counter, so every call would have to assume that it was just written.
        with torch.inference_mode(False):
            self.register_buffer("packed", torch.from_dlpack(weight._packed).clone())

    @classmethod
    def from_blocks(cls, blocks: Buffer | Tensor, quant: str, shape: ShapeLike) -> QuantizedWeight:
        """`cudrv.QuantizedWeight.from_blocks`: builds a weight from raw GGUF blocks, on the host or the GPU."""
        return cls(eager.QuantizedWeight.from_blocks(_to_source(blocks), quant, shape, stream=_get_stream()))

    @classmethod
    def from_gguf(cls, file: GgufFile, name: str) -> QuantizedWeight:
        """`cudrv.QuantizedWeight.from_gguf`: loads a matrix or an expert tensor from a .gguf file."""
        return cls(eager.QuantizedWeight.from_gguf(file, name, stream=_get_stream()))

    @classmethod
    def from_float(cls, matrix: ArrayLike | Tensor, quant: str) -> QuantizedWeight:
        """`cudrv.QuantizedWeight.from_float`: quantizes a matrix to ggml's bytes, on the GPU if it is there."""
        values = _to_float_source(matrix) if isinstance(matrix, Tensor) else matrix
        return cls(eager.QuantizedWeight.from_float(values, quant, stream=_get_stream()))

    def __getitem__(self, expert: SupportsIndex) -> ExpertWeight:
        """One matrix of an expert tensor, without a copy. A negative `expert` counts from the end.

        Raises:
            TypeError: The weight is a single matrix, or `expert` is not an integer.
            IndexError: `expert` is out of range.
        """
        # The conversion to an index would make torch.compile compile a graph for each expert.
        if type(expert) is int and len(self.shape) == 3 and 0 <= expert < self.shape[0]:
            return ExpertWeight(self, expert)
        return ExpertWeight(self, to_expert_index(expert, self.shape))

    def extra_repr(self) -> str:
        """The type and the shape."""
        return f"quant={self.quant!r}, shape={self.shape}"

    def get_extra_state(self) -> Tensor:
        """The type, the shape and `exceeds_fp16`, as a tensor so that safetensors can store them."""
        return torch.tensor([FORMATS[self.quant].type_id, *self.shape, int(self.exceeds_fp16)], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Restores `exceeds_fp16`. Raises ValueError if the state is that of another type or shape."""
        self._check_extra_state(state)
        self.exceeds_fp16 = bool(state[-1])

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *arguments: Any) -> None:
        # PyTorch copies `packed` before it sets the extra state, and some types have the same packed shape.
        if (state := state_dict.get(f"{prefix}_extra_state")) is not None:
            self._check_extra_state(state)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _check_extra_state(self, state: Tensor) -> None:
        type_id, *shape, _ = state.tolist()
        quant = _STATE_QUANTS.get(type_id, f"GGUF type {type_id}")
        if (quant, *shape) != (self.quant, *self.shape):
            raise ValueError(
                f"the state is of a {quant} weight of shape {tuple(shape)}; "
                f"it must be {self.quant} of shape {self.shape}"
            )


@dataclasses.dataclass(frozen=True)
class ExpertWeight:
    """The result of `weight[expert]`, which the ops take as a matrix. It follows `weight` through `.to()` and loads.

    Attributes:
        experts: The [experts, out_features, in_features] weight.
        expert: The index of the matrix.
    """

    experts: QuantizedWeight
    expert: int

    @property
    def quant(self) -> str:
        """The GGUF type."""
        return self.experts.quant

    @property
    def shape(self) -> Shape:
        """(out_features, in_features)."""
        return self.experts.shape[1:]


def _to_float_source(matrix: Tensor) -> ArrayLike | Tensor:
    matrix = matrix.detach().resolve_neg()
    if not matrix.is_cuda:
        return matrix.cpu().float().numpy()
    dtype = matrix.dtype if matrix.dtype in (torch.bfloat16, torch.float16) else torch.float32
    return matrix.to("cuda", dtype).contiguous()


def _to_source(blocks: Buffer | Tensor) -> Buffer | Tensor:
    return blocks.numpy() if isinstance(blocks, Tensor) and blocks.is_cpu else blocks


def _get_stream() -> torch.cuda.Stream:
    return torch.cuda.current_stream()
