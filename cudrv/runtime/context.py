"""Finds a usable GPU, and holds what cudrv keeps per CUDA context."""

import functools
import os
import threading

from cuda.bindings import driver
from cuda.core import Device, Kernel, ObjectCode
from cuda.pathfinder import DynamicLibNotFoundError

from cudrv.core.errors import GpuUnavailableError
from cudrv.core.plan import Cubin, DeviceProperties, Variant
from cudrv.runtime import compiler
from cudrv.runtime.driver import SUCCESS, check, create_private_stream, current_context, relaxed_capture_mode
from cudrv.runtime.pytorch import exclude_from_tracing
from cudrv.runtime.status import StatusWordPool

COMPUTE_CAPABILITY = (9, 0)
CUDA_MAJOR = 13


@functools.cache
def get_driver_version() -> tuple[int, int]:
    """Initializes the driver, and returns the CUDA version that it supports."""
    try:
        (error,) = driver.cuInit(0)
    except (DynamicLibNotFoundError, RuntimeError) as cause:
        raise GpuUnavailableError("no NVIDIA driver was found; cudrv needs a Hopper GPU (sm_90)") from cause
    if error == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise GpuUnavailableError(
            "this process was forked after CUDA was initialized, and CUDA cannot be used in a forked child; "
            'start it with the "spawn" or "forkserver" method'
        )
    if error != SUCCESS:
        raise GpuUnavailableError(
            f"the NVIDIA driver has no usable GPU ({error.name}); cudrv needs a Hopper GPU (sm_90)"
        )
    version = check(driver.cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


os.register_at_fork(after_in_child=get_driver_version.cache_clear)


def check_support(name: str, capability: tuple[int, int], driver_cuda: tuple[int, int]) -> None:
    if capability != COMPUTE_CAPABILITY:
        raise GpuUnavailableError(f"{name} is sm_{capability[0]}{capability[1]}; cudrv needs a Hopper GPU (sm_90)")
    # A cubin loads on any driver of its compiler's major version, or a later one.
    if driver_cuda[0] < CUDA_MAJOR:
        raise GpuUnavailableError(
            f"the NVIDIA driver supports CUDA {driver_cuda[0]}.{driver_cuda[1]}, but the kernels are compiled with "
            f"CUDA {CUDA_MAJOR}; upgrade the driver"
        )


@exclude_from_tracing
def require_gpu(device_id: int | None = None) -> Device:
    """Checks that cudrv can run on a GPU.

    Args:
        device_id: The GPU's index, or None for the current one.

    Returns:
        Its cuda.core `Device`.

    Raises:
        GpuUnavailableError: There is no driver or GPU, either is unsuitable, or the process is a forked child.
    """
    driver_cuda = get_driver_version()
    device = Device(device_id)
    major, minor = device.compute_capability
    check_support(device.name, (major, minor), driver_cuda)
    return device


@functools.cache
def get_primary_context(device_id: int) -> int:
    return int(check(driver.cuDevicePrimaryCtxRetain(device_id)))


def get_default_stream_context(caller_context: int, device_id: int) -> int:
    """The context whose default stream another library means, when it works on this GPU."""
    if caller_context and int(check(driver.cuCtxGetDevice_v2(caller_context))) == device_id:
        return caller_context
    return get_primary_context(device_id)


class ContextState:
    """The state of one context, which may be a green context. Built with that context current."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self.device_id = int(check(driver.cuCtxGetDevice()))
        self.device = require_gpu(self.device_id)
        self.memory_bytes = int(check(driver.cuDeviceTotalMem(self.device_id)))
        self.properties = _query_properties(handle)
        self.status_words = StatusWordPool()
        # It never waits for a caller's stream, so it is quick to synchronize.
        self.private_stream = create_private_stream()
        self._kernels: dict[Variant | Cubin, Kernel] = {}

    def get_kernel(self, variant: Variant | Cubin) -> Kernel:
        """Kernels stay loaded for the life of the process, so no graph outlives one."""
        if variant not in self._kernels:
            kernel = ObjectCode.from_cubin(compiler.get_cubin(variant)).get_kernel(variant.kernel)
            self._allow_all_shared_memory(kernel)
            self._kernels.setdefault(variant, kernel)
        return self._kernels[variant]

    def _allow_all_shared_memory(self, kernel: Kernel) -> None:
        attributes = driver.CUfunction_attribute
        static_bytes = check(
            driver.cuKernelGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel.handle, self.device_id)
        )
        dynamic_bytes = self.device.properties.max_shared_memory_per_block_optin - static_bytes
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(driver.cuKernelSetAttribute(limit, dynamic_bytes, kernel.handle, self.device_id))


def _query_properties(context: int) -> DeviceProperties:
    resource = check(driver.cuCtxGetDevResource(context, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    # A cluster must lie within one GPC, and a partition guarantees only this many SMs in one.
    max_cluster_size = min(max(resource.sm.smCoscheduledAlignment, 1), DeviceProperties().max_cluster_size)
    return DeviceProperties(resource.sm.smCount, max_cluster_size)


# By the context's unique id, since a new context may get the handle of a destroyed one.
_context_states: dict[int, ContextState] = {}
_creation_lock = threading.Lock()


def get_context_state(handle: int) -> ContextState:
    context_id = int(check(driver.cuCtxGetId(handle)))
    if context_id not in _context_states:
        with _creation_lock, current_context(handle), relaxed_capture_mode():
            if context_id not in _context_states:
                _context_states[context_id] = ContextState(handle)
    return _context_states[context_id]
