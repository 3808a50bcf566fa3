"""QuantizedWeight: a GGUF matrix on the device, and its dequantization."""

from __future__ import annotations

import dataclasses
from collections.abc import Buffer
from typing import Any, SupportsIndex

from numpy.typing import ArrayLike

from cudrv.core.array_spec import Shape, ShapeLike
from cudrv.core.dtypes import F32, FLOAT_TYPES, U8, DTypeLike
from cudrv.core.validation import check_class
from cudrv.formats.gguf import GgufFile
from cudrv.ops.gguf import reference
from cudrv.ops.gguf.block_encoding import check_encodable
from cudrv.ops.gguf.expert_axis import add_expert_axis, make_expert_axis_error, split_expert_axis, to_expert_index
from cudrv.ops.gguf.packing import enqueue_packing, pack_device_blocks, pack_device_floats, pack_host_weights
from cudrv.ops.gguf.spec import WeightLayout
from cudrv.ops.gguf.weight_plan import plan_dequantize_rows
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.creation import asarray, empty, is_on_device
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.dry_run import DryRun
from cudrv.runtime.protocols import Operand, StreamLike
from cudrv.runtime.pytorch import exclude_from_tracing


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An immutable [out_features, in_features] matrix, or one per expert, repacked for the kernels without loss.

    Ops take one matrix. `weight[expert]` is a view of one expert's.

    Building one synchronizes the stream, since kernels prefetch weights while the previous kernel is still running.

    Attributes:
        layout: The GGUF type and the shape of one matrix.
        exceeds_fp16: Whether a weight may be too large or too small for float16. The experts share one value.
        expert_count: None for a single matrix.
    """

    layout: WeightLayout
    exceeds_fp16: bool
    _packed: DeviceArray = dataclasses.field(repr=False)
    expert_count: int | None = None

    @property
    def shape(self) -> Shape:
        """(out_features, in_features) or (experts, out_features, in_features)."""
        return add_expert_axis(self.layout.shape, self.expert_count)

    @property
    def quant(self) -> str:
        """The GGUF type's name in lower case, such as "q4_k"."""
        return self.layout.quant

    @property
    def nbytes(self) -> int:
        """The device memory in use: about the file's size, with rows rounded up to 16 and columns to 64."""
        return self._packed.nbytes

    def __getitem__(self, expert: SupportsIndex) -> QuantizedWeight:
        packed = self._packed[to_expert_index(expert, self.shape)]
        return QuantizedWeight(self.layout, self.exceeds_fp16, packed)

    @classmethod
    @exclude_from_tracing
    def from_blocks(
        cls, blocks: Buffer | Operand, quant: str, shape: ShapeLike, *, stream: StreamLike
    ) -> QuantizedWeight:
        """Builds a weight from raw GGUF blocks.

        Args:
            blocks: The blocks in the file's order, as host bytes or a contiguous device array.
            quant: The GGUF type's name, such as "q4_k".
            shape: [out_features, in_features] or [experts, out_features, in_features]. A row is whole blocks.
            stream: The stream that repacks the blocks. It is synchronized, and must not be capturing.

        Returns:
            The weight.

        Raises:
            TypeError: `blocks` is not bytes or an array.
            ValueError: `quant` or `shape` is unsupported, or `blocks` has the wrong size.
        """
        source: Any = blocks
        if not is_on_device(source):
            return cls._from_host(reference.QuantizedWeight.from_blocks(source, quant, shape), stream)
        layout, expert_count = split_expert_axis(quant, shape)
        if isinstance(stream, DryRun):
            # A bundle packs any weights that it is given, so its plans must allow for the largest scales.
            return cls(layout, True, enqueue_packing(source, layout, expert_count, None, stream), expert_count)
        return cls(*pack_device_blocks(source, layout, expert_count, stream))

    @classmethod
    @exclude_from_tracing
    def from_gguf(cls, file: GgufFile, name: str, *, stream: StreamLike) -> QuantizedWeight:
        """Loads a 2-D or 3-D tensor of a .gguf model. `cudrv.load_gguf` loads all of them.

        Args:
            file: The path of the model or of any of its shards, or a `gguf.GGUFReader`, which is not parsed again.
            name: The tensor's name.
            stream: The stream that repacks the blocks. It is synchronized, and must not be capturing.

        Returns:
            The weight.

        Raises:
            FileNotFoundError: The file is missing, or it lacks the tensor and another shard is missing.
            ImportError: `file` is a path and the `gguf` package is not installed.
            ValueError: A file is invalid or big-endian, or the tensor is missing or has an unsupported type or shape.
        """
        return cls._from_host(reference.QuantizedWeight.from_gguf(file, name), stream)

    @classmethod
    @exclude_from_tracing
    def from_float(cls, matrix: ArrayLike | Operand, quant: str, *, stream: StreamLike) -> QuantizedWeight:
        """Quantizes a matrix to the same bytes as the `gguf` package.

        A device array of bfloat16, float16 or float32 is quantized on the GPU, and any other array on the host.

        Args:
            matrix: [out_features, in_features] or [experts, out_features, in_features]. A row is whole blocks.
            quant: "q4_0", "q5_0" or "q8_0"; or "f16", "bf16" or "f32", which are casts.
            stream: The stream to enqueue on. It is synchronized, and must not be capturing.

        Returns:
            The weight.

        Raises:
            ValueError: `quant` or the shape is unsupported, or a block's scale is not finite in float16.
        """
        check_encodable(quant)
        source: Any = matrix
        if is_on_device(source):
            array = asarray(source, stream=stream)
            layout, expert_count = split_expert_axis(quant, array.shape)
            if array.dtype in FLOAT_TYPES:
                return cls(*pack_device_floats(array, layout, expert_count, stream))
            source = array.numpy(stream=stream)
        return cls._from_host(reference.QuantizedWeight.from_float(source, quant), stream)

    @classmethod
    def _from_host(cls, weight: reference.QuantizedWeight, stream: StreamLike) -> QuantizedWeight:
        if isinstance(stream, DryRun):
            placeholder = empty(weight.blocks.size, U8, stream=stream)
            return cls.from_blocks(placeholder, weight.quant, weight.shape, stream=stream)
        (fields,) = pack_host_weights([weight], stream)
        return cls(*fields)


def get_packed_array(weight: QuantizedWeight) -> DeviceArray:
    """The kernels' `weight` operand. Raises TypeError or ValueError unless `weight` is one matrix on the device."""
    check_class("weight", weight, QuantizedWeight)
    if weight.expert_count is not None:
        raise make_expert_axis_error(weight.shape)
    return weight._packed


def dequantize_rows[Out: Operand](
    weight: QuantizedWeight,
    rows: Operand | None = None,
    *,
    dtype: DTypeLike = F32,
    out: Out | None = None,
    stream: StreamLike,
) -> Out | DeviceArray:
    """Dequantizes all or some rows of a weight.

    Args:
        weight: The [out_features, in_features] matrix.
        rows: A one-dimensional int32 or int64 device array of row indices, or None for all rows.
        dtype: bfloat16, float16 or float32.
        out: An optional result array of `dtype`, with any row stride.
        stream: The stream to enqueue on.

    Returns:
        [row count, in_features] values, computed in float32 and then rounded to `dtype`: `out` if it is given.

    Raises:
        TypeError: `weight` is not a QuantizedWeight, or a type is unsupported.
        ValueError: `weight` has an expert axis, or `rows` or `out` has the wrong shape or strides.
        InvalidInputError: At a later op or synchronization, if an index is outside the weight. Its row is NaN.
    """
    operands = {"weight": get_packed_array(weight), "rows": rows, "out": out}
    _, allocated = dispatch_op(plan_dequantize_rows, stream, operands, weight.layout, dtype)
    return allocated["out"] if out is None else out
