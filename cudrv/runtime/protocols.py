"""The types of the arrays and streams that the public functions accept."""

from typing import Any, Protocol, SupportsInt


class SupportsDLPack(Protocol):
    """A DeviceArray, or a GPU array of PyTorch, CuPy, JAX or any other DLPack producer."""

    def __dlpack__(self, *, stream: Any = ...) -> Any: ...

    def __dlpack_device__(self) -> tuple[Any, int]: ...


class SupportsCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


class SupportsCudaStream(Protocol):
    """A cuda.core, `torch.cuda` or CuPy stream."""

    def __cuda_stream__(self) -> tuple[int, int]: ...


class AcceleratorStream(Protocol):
    """A `torch.Stream`, as `torch.accelerator` returns."""

    stream_id: int
    device_index: int
    device_type: int


type Operand = SupportsDLPack | SupportsCudaArrayInterface
# An integer is a raw handle, as is a `cuda.bindings.driver.CUstream`.
type StreamLike = SupportsCudaStream | AcceleratorStream | SupportsInt
