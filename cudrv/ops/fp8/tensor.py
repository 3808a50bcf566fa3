"""GroupQuantized: a grouped FP8 tensor on the device."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudrv.core.array_spec import Shape
from cudrv.core.dtypes import F32, DType, DTypeLike
from cudrv.ops.common.rounding import HostArray
from cudrv.ops.copy.api import copy_array
from cudrv.ops.fp8.buffer_spec import Fp8Buffers, GroupView, make_group_views
from cudrv.ops.fp8.checkpoint import export_checkpoint, import_checkpoint
from cudrv.ops.fp8.group_spec import to_host_sizes
from cudrv.ops.fp8.reference import GroupQuantized as HostGroupQuantized
from cudrv.ops.fp8.spec import Fp8Layout
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.creation import asarray, empty, is_on_device, zeros
from cudrv.runtime.protocols import Operand, StreamLike
from cudrv.runtime.pytorch import exclude_from_tracing

type CheckpointTensor = Operand | HostArray | Sequence[CheckpointTensor]


@dataclasses.dataclass(frozen=True, eq=False)
class GroupQuantized(Fp8Buffers[Any]):
    """A quantized tensor. Its buffers are DeviceArrays, or the arrays from which the caller built it.

    A buffer that was not requested is None. `layout.buffers` has every shape and type.

    Attributes:
        layout: The tensor's Fp8Layout.
        groups: The sizes and first padded rows of its groups.
        rowwise: The codes, [padded rows, K].
        rowwise_scale_inv: Their float32 scales.
        columnwise: The codes, flat, with each group as [K, its padded rows].
        columnwise_scale_inv: Their float32 scales.
        dbias: Each group's column sums, [groups, K].
        row_groups: In DeepGEMM's 1D rowwise layout, int32 [padded rows]: each real row's group, and -1 elsewhere.
    """

    @classmethod
    @exclude_from_tracing
    def empty(cls, layout: Fp8Layout, *, stream: StreamLike) -> GroupQuantized:
        """Allocates uninitialized buffers, to pass as `out=`.

        Args:
            layout: From `group_quantize_layout` or an earlier result.
            stream: The stream on which to allocate.

        Returns:
            A tensor with every buffer in `layout.buffers`.

        Raises:
            MemoryError: The GPU has too little free memory.
        """
        buffers = {name: empty(spec.shape, spec.dtype, stream=stream) for name, spec in layout.buffers.items()}
        return cls.of(layout, buffers)

    @classmethod
    @exclude_from_tracing
    def from_checkpoint(
        cls,
        weight: CheckpointTensor,
        weight_scale_inv: CheckpointTensor,
        *,
        columnwise: bool = False,
        stream: StreamLike,
    ) -> GroupQuantized:
        """Makes a 2D tensor from the codes and scales of a block-FP8 checkpoint. No value changes.

        A contiguous, 16-byte aligned GPU array is aliased, not copied, if it needs neither padding nor a cast.

        Args:
            weight: [N, K] or [experts, N, K], as a NumPy or GPU array of float8_e4m3fn, float8_e5m2, or uint8 that
                holds e4m3. K is a multiple of 16. It may also be a list of experts, each a matrix or a tuple of
                matrices whose rows are concatenated, such as (gate, up).
            weight_scale_inv: float32 or bfloat16 [..., ceil(N / 128), ceil(K / 128)], nested like `weight`.
            columnwise: Whether to add the transposed copy, which the backward pass reads.
            stream: The stream in whose order the result is ready.

        Returns:
            A tensor with one group per expert, and `scale_layout="deepgemm"`.

        Raises:
            TypeError: An array has an unsupported type or dtype.
            ValueError: The shapes do not match, or a matrix of a tuple starts at a row that is not a multiple of 128.
            MemoryError: The GPU has too little free memory.
        """
        return cls.of(*import_checkpoint(weight, weight_scale_inv, columnwise, _DeviceBackend(stream)))

    @exclude_from_tracing
    def to_checkpoint(self, *, scale_dtype: DTypeLike = F32, stream: StreamLike) -> tuple[DeviceArray, DeviceArray]:
        """Copies the codes and scales into the shapes of a block-FP8 checkpoint, without padding.

        Args:
            scale_dtype: float32, or bfloat16, to which the scales are rounded to nearest even.
            stream: The stream in whose order the result is ready.

        Returns:
            `weight`, of `layout.shape`, and `weight_scale_inv`, [..., ceil(N / 128), ceil(K / 128)].

        Raises:
            TypeError: `scale_dtype` is unsupported.
            ValueError: The blocks are 1D, or the groups are not one whole matrix or the experts of [experts, N, K].
        """
        return export_checkpoint(self.layout, self._get_arrays(stream), scale_dtype, _DeviceBackend(stream))

    @exclude_from_tracing
    def numpy(self, *, stream: StreamLike) -> HostGroupQuantized:
        """Copies every buffer to the host.

        Args:
            stream: The stream to copy on and to synchronize.

        Returns:
            A `cudrv.reference.GroupQuantized`.

        Raises:
            InvalidInputError: Earlier work on the stream reported a device-side error.
        """
        buffers = {name: array.numpy(stream=stream) for name, array in self._get_arrays(stream).items()}
        return HostGroupQuantized.of(self.layout, buffers)

    @exclude_from_tracing
    def split(self, sizes: Sequence[int] | None = None, *, stream: StreamLike) -> list[GroupView[DeviceArray]]:
        """Makes views of each group's codes and scales.

        Args:
            sizes: Each group's real row count. If None, they are read from the device, which synchronizes the stream.
            stream: The stream on which the views will be used.

        Returns:
            One GroupView per group.

        Raises:
            ValueError: The sizes do not fit the layout.
        """
        arrays = self._get_arrays(stream)
        host_sizes = to_host_sizes(arrays["sizes"].numpy(stream=stream) if sizes is None else sizes)
        return list(make_group_views(self.layout, arrays, host_sizes))

    @functools.cached_property
    def output_operands(self) -> dict[str, Operand]:
        """The buffers, by their operand names as an op's `out`."""
        return {f"out.{name}": self.get_buffer(name) for name in self.layout.buffers}

    def _get_arrays(self, stream: StreamLike) -> dict[str, DeviceArray]:
        """The buffers in the layout's own shapes and types."""
        return {
            name: asarray(self.get_buffer(name), stream=stream).view(spec.dtype).reshape(spec.shape)
            for name, spec in self.layout.buffers.items()
        }


@dataclasses.dataclass(frozen=True)
class _DeviceBackend:
    """The ArrayBackend of a stream. NumPy arrays stay on the host until they are copied into a buffer."""

    stream: StreamLike

    def import_array(self, name: str, value: Any) -> DeviceArray | HostArray:
        if isinstance(value, np.ndarray):
            return value
        if not is_on_device(value):
            raise TypeError(f"{name} is a {type(value).__name__} on the host; it must be a NumPy array or on the GPU")
        return asarray(value, stream=self.stream)

    def can_alias(self, array: DeviceArray | HostArray) -> bool:
        return isinstance(array, DeviceArray) and array.spec.is_contiguous and array.spec.aligned

    def allocate_array(self, shape: Shape, dtype: DType, *, is_zeroed: bool = False) -> DeviceArray:
        allocate = zeros if is_zeroed else empty
        return allocate(shape, dtype, stream=self.stream)

    def copy_array(self, source: DeviceArray | HostArray, target: DeviceArray) -> None:
        if isinstance(source, DeviceArray):
            copy_array(source, out=target, stream=self.stream)
        else:
            target.copy_from(source.astype(target.dtype, copy=False), stream=self.stream)
