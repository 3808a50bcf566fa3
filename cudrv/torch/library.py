"""Registers an op in `torch.ops.cudrv`.

`torch.library.custom_op` enters Python twice per call, for autograd and for the device, which takes as long as the
launch. Here the autograd kernel calls the device kernel itself whenever no other dispatch key lies between them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad

from cudrv.runtime.dispatch import TensorStream
from cudrv.runtime.pytorch import exclude_from_tracing
from cudrv.torch.tensors import get_current_stream

NAMESPACE = "cudrv"

# Takes a TensorStream, and then the arguments of the schema.
type Kernel = Callable[..., Any]
type Op = Callable[..., Any]

_library = torch.library.Library(NAMESPACE, "DEF")
# The CPU's kernel is the same one, which then names the argument that is not on a GPU.
_BACKENDS = "CUDA", "CPU"


def _get_keyset_bits(first_key: str, second_key: str) -> int:
    first_set, second_set = (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in (first_key, second_key))
    return int((first_set | second_set).raw_repr())


# The keys of a call with no subclass, dispatch mode, transform or lazy negation.
_PLAIN_KEYSETS = {_get_keyset_bits(backend, f"Autograd{backend}") for backend in _BACKENDS}
# Dispatch modes, transforms and tracers each add a key to those that a thread starts with.
_MODE_KEY_MASK = ~_get_keyset_bits("BackendSelect", "ADInplaceOrView")


class Gradient(NamedTuple):
    """`save_context(ctx, result, *arguments)` keeps what `backward(ctx, *grads)` needs for each argument's gradient."""

    save_context: Callable[..., None]
    backward: Callable[..., Sequence[Any]]


def define_op(
    name: str,
    parameters: str,
    result: str,
    kernel: Kernel,
    fake: Callable[..., Any],
    gradient: Gradient | None = None,
    *,
    accepts_any_strides: bool = False,
) -> tuple[Op, Op]:
    """Returns the op `name`, and `name_out`, which writes to one more argument: the last one of `kernel`.

    `result` is "Tensor" or "Tensor[]". The first parameter, a tensor or a list of them, selects the device. Unless
    `accepts_any_strides`, an input whose innermost stride is not 1 reaches `kernel` as a contiguous copy.
    """
    op = register_op(name, f"({parameters}) -> {result}", kernel, fake, gradient, accepts_any_strides)
    out_type = result.replace("Tensor", "Tensor(a!)")
    return op, define_mutating_op(f"{name}_out", f"{parameters}, {out_type} out", kernel, accepts_any_strides)


def define_mutating_op(name: str, parameters: str, kernel: Kernel, accepts_any_strides: bool = False) -> Op:
    """Returns an op that only writes to its arguments."""

    def discard_result(*arguments: Any) -> None:
        kernel(*arguments)

    return register_op(
        name, f"({parameters}) -> ()", discard_result, lambda *arguments: None, None, accepts_any_strides
    )


def is_tracing() -> bool:
    """Whether torch.compile, a dispatch mode, a transform or a tracer sees the ops that are called now."""
    return bool(torch.compiler.is_compiling() or _C._dispatch_tls_local_include_set().raw_repr() & _MODE_KEY_MASK)


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd records an op on these tensors."""
    return torch.is_grad_enabled() and any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)


def get_direct_stream(*tensors: Tensor | None) -> TensorStream | None:
    """The stream for a call of the eager function, or None if the dispatcher has any work to do on these inputs.

    For ops that take or return objects, whose conversion to and from a schema costs more than the launch.
    """
    if (
        is_tracing()
        or _C._is_torch_function_mode_enabled()
        or _C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return None
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) is not Tensor
            or (tensor.requires_grad and _C.is_grad_enabled())
            or tensor.is_neg()
            or not tensor.is_contiguous()
        ):
            return None
    return None if tensors[0] is None else _get_active_stream(tensors[0])


def register_op(
    name: str,
    signature: str,
    kernel: Kernel,
    fake: Callable[..., Any],
    gradient: Gradient | None = None,
    accepts_any_strides: bool = False,
) -> Op:
    """Returns the op `name`, with any `signature`."""
    _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    op: Op = getattr(getattr(torch.ops, NAMESPACE), name).default
    device_kernel = _make_device_kernel(op, kernel, accepts_any_strides)
    for backend in _BACKENDS:
        _library.impl(name, exclude_from_tracing(device_kernel), backend)
    autograd_kernel = _make_autograd_kernel(name, op, device_kernel, gradient)
    _library.impl(name, exclude_from_tracing(autograd_kernel), "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_library)
    return op


def _make_device_kernel(op: Any, kernel: Kernel, accepts_any_strides: bool) -> Callable[..., Any]:
    parameters = op._schema.arguments
    input_indices = [
        index
        for index, parameter in enumerate(parameters)
        if parameter.type.isSubtypeOf(_C.OptionalType.ofTensor()) and not (parameter.is_write or accepts_any_strides)
    ]
    starts_with_list = parameters[0].type == _C.ListType.ofTensors()

    def run_on_device(*arguments: Any) -> Any:
        for index in input_indices:
            tensor = arguments[index]
            if tensor is not None and not tensor.is_contiguous() and tensor.stride(-1) != 1:
                arguments = *arguments[:index], tensor.contiguous(), *arguments[index + 1 :]
        first_tensor = arguments[0][0] if starts_with_list else arguments[0]
        stream = _get_active_stream(first_tensor)
        if stream is not None:
            return kernel(stream, *arguments)
        if not first_tensor.is_cuda:
            raise TypeError(f"{parameters[0].name} is a tensor on {first_tensor.device}; it must be on a GPU")
        # The handle of a default stream does not identify its device.
        with torch.cuda.device(first_tensor.device):
            return kernel(get_current_stream(first_tensor.get_device()), *arguments)

    return run_on_device


def _get_active_stream(tensor: Tensor) -> TensorStream | None:
    """The current stream, or None unless the tensor is on the current GPU."""
    device_index = tensor.get_device()
    return get_current_stream(device_index) if tensor.is_cuda and device_index == _C._cuda_getDevice() else None


def _make_autograd_kernel(
    name: str, op: Any, device_kernel: Callable[..., Any], gradient: Gradient | None
) -> Callable[..., Any]:
    def run_below_autograd(keyset: Any, arguments: Sequence[Any]) -> Any:
        if keyset.raw_repr() in _PLAIN_KEYSETS:
            return device_kernel(*arguments)
        with _C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & _C._after_autograd_keyset, *arguments)

    function = _make_autograd_function(name, run_below_autograd, gradient)

    def run_with_autograd(keyset: Any, *arguments: Any) -> Any:
        is_recorded = _C.is_grad_enabled() and _C._any_requires_grad(*arguments)
        # In forward mode, the Function raises for an argument with a tangent, which would otherwise be dropped.
        if not is_recorded and forward_ad._current_level < 0:
            return run_below_autograd(keyset, arguments)
        if op._schema.is_mutable:
            raise RuntimeError(
                f"{op} writes to an argument, which autograd cannot record; call it under torch.no_grad(), "
                "or on tensors that require no gradient"
            )
        result = function.apply(*arguments, keyset)
        return list(result) if isinstance(result, tuple) else result

    return run_with_autograd


def _make_autograd_function(name: str, run_below_autograd: Callable[..., Any], gradient: Gradient | None) -> Any:
    def forward(ctx: Any, *inputs: Any) -> Any:
        *arguments, keyset = inputs
        result = run_below_autograd(keyset, arguments)
        if gradient is not None:
            gradient.save_context(ctx, result, *arguments)
        return tuple(result) if isinstance(result, list) else result

    def backward(ctx: Any, *grads: Any) -> Any:
        if gradient is None:
            raise RuntimeError(
                f"cudrv.torch.{name} has no backward pass; detach its inputs, call it under torch.no_grad(), "
                "or wrap it in a torch.autograd.Function"
            )
        return *gradient.backward(ctx, *grads), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
