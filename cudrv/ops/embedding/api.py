"""Token + position embedding and its backward pass. docs/embedding.md has the details."""

from collections.abc import Sequence
from typing import SupportsIndex, cast

from cudrv.core.array_spec import ShapeLike
from cudrv.core.validation import to_shape
from cudrv.ops.embedding.backward_plan import make_workspace_layout, plan_embed_backward
from cudrv.ops.embedding.plan import plan_embed
from cudrv.ops.embedding.spec import HostStart, to_host_start
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.creation import is_on_device
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.protocols import Operand, StreamLike

type StartLike = SupportsIndex | Sequence[SupportsIndex] | Operand


def embed[Out: Operand](
    ids: Operand,
    wte: Operand,
    wpe: Operand | None = None,
    *,
    start: StartLike = 0,
    out: Out | None = None,
    stream: StreamLike,
) -> Out | DeviceArray:
    """Looks up token and position embeddings: `out[b, t] = wte[ids[b, t]] + wpe[start + t]`, rounded once.

    Args:
        ids: [batch, seq] in int32 or int64.
        wte: The token table, [vocab, channels] in bfloat16, float16 or float32.
        wpe: The position table, [positions, channels] in the dtype of `wte`. If None, nothing is added.
        start: The position of each sequence's first token: one integer for all, or [batch] integers on the host or in
            an int32 or int64 device array.
        out: Receives the result. Allocated if None.
        stream: The stream to launch on.

    Returns:
        `out` or a new DeviceArray: [batch, seq, channels] in the dtype of `wte`.

    Raises:
        TypeError: An operand is not a device array of the required dtype, or `start` does not consist of integers.
        ValueError: A shape or stride is invalid, `out` overlaps an input, or a host position is outside `wpe`.
        InvalidInputError: An id or a device position is outside its table. That token's row is NaN, and the error is
            raised by a later synchronization or op.
    """
    device_start, host_start = _split_start(start)
    operands = {"ids": ids, "wte": wte, "wpe": wpe, "start": device_start, "out": out}
    _, allocated = dispatch_op(plan_embed, stream, operands, host_start)
    return allocated["out"] if out is None else out


def embed_backward(
    grad: Operand,
    ids: Operand,
    dwte: Operand | None,
    dwpe: Operand | None = None,
    *,
    start: StartLike = 0,
    workspace: Operand | None = None,
    stream: StreamLike,
) -> None:
    """Adds each row of `grad` into the rows of `dwte` and `dwpe` that `embed` read for its token.

    The sums are in float32, in a fixed order, so the result is deterministic.

    Args:
        grad: [batch, seq, channels] in bfloat16, float16 or float32.
        ids: [batch, seq] in int32 or int64.
        dwte: The token table's gradient, [vocab, channels] in float32 or the dtype of `grad`. Skipped if None.
        dwpe: The position table's gradient, [positions, channels] in float32 or the dtype of `grad`. Skipped if None.
        start: As for `embed`.
        workspace: A contiguous, 16-byte-aligned array of at least `embed_backward_workspace_bytes(grad.shape)` bytes.
            Allocated if None.
        stream: The stream to launch on.

    Raises:
        TypeError: An operand is not a device array of the required dtype, or `start` does not consist of integers.
        ValueError: A shape, a stride or `workspace` is invalid, a written operand overlaps another, or a host
            position is outside `dwpe`.
        InvalidInputError: An id or a device position is outside its table. That token adds nothing to that table, and
            the error is raised by a later synchronization or op.
    """
    device_start, host_start = _split_start(start)
    operands = {"grad": grad, "ids": ids, "dwte": dwte, "dwpe": dwpe, "start": device_start, "workspace": workspace}
    dispatch_op(plan_embed_backward, stream, operands, host_start)


def embed_backward_workspace_bytes(grad_shape: ShapeLike) -> int:
    """The workspace size of `embed_backward`, which does not depend on the tables. Needs no GPU.

    Args:
        grad_shape: [batch, seq, channels].

    Returns:
        The size in bytes, which is 0 for few tokens.

    Raises:
        ValueError: `grad_shape` is not three non-negative lengths.
    """
    shape = to_shape(grad_shape)
    if len(shape) != 3:
        raise ValueError(f"grad_shape is {shape}; it must be [batch, seq, channels]")
    layout = make_workspace_layout(shape)
    return 0 if layout is None else layout.nbytes


def _split_start(start: StartLike) -> tuple[Operand | None, HostStart]:
    """A start on the device is an operand, and a start on the host is an option of the plan."""
    if type(start) is int:
        return None, start
    if is_on_device(start):
        return cast("Operand", start), 0
    return None, to_host_start(start)
