"""What the runtime asks of PyTorch. It is used only if the program has imported it."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, cast

_modules = sys.modules


def is_tensor(value: object) -> bool:
    torch = _modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def get_current_stream_handle(device_id: int) -> int:
    """Asks as Triton and torch.compile do: the public `current_stream` costs as much as a whole call."""
    handle: int = _modules["torch"]._C._cuda_getCurrentRawStream(device_id)
    return handle


def get_accelerator_stream_handle(stream: Any) -> int | None:
    """The handle of a CUDA `torch.Stream`, or None for any other object."""
    torch = _modules.get("torch")
    if torch is None or not isinstance(stream, torch.Stream) or stream.device.type != "cuda":
        return None
    identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return int(torch.cuda.Stream(**identity).cuda_stream)


def increment_versions(tensors: Iterable[Any]) -> None:
    """Tells autograd that the tensors were written in place, as `torch.autograd.graph.increment_version` does."""
    _modules["torch"]._C._increment_version(tensors)


def is_traced() -> bool:
    """Whether the caller runs under torch.compile. Call it only if `torch._dynamo` is imported."""
    torch = _modules["torch"]
    # The callback is set where Dynamo skipped the caller's frame, but would still trace those below it.
    return bool(torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback())


def disable_tracing[Function: Callable[..., Any]](function: Function) -> Function:
    return cast(Function, _modules["torch"].compiler.disable(function))


def exclude_from_tracing[Function: Callable[..., Any]](function: Function) -> Function:
    """Makes a call under torch.compile a graph break, since Dynamo cannot trace driver calls."""

    @functools.wraps(function)
    def call_untraced(*arguments: Any, **keywords: Any) -> Any:
        if "torch._dynamo" in _modules and is_traced():
            return disable_tracing(function)(*arguments, **keywords)
        return function(*arguments, **keywords)

    return cast(Function, call_untraced)
