"""The exceptions that cudrv adds to ValueError, TypeError and MemoryError."""


class GpuUnavailableError(RuntimeError):
    """There is no driver, no GPU, or none that the kernels run on."""


class InvalidInputError(ValueError):
    """A kernel met input that only the device can see to be wrong. The stream is still usable."""


class BundleError(ValueError):
    """An exported bundle is damaged, or of a format that this release does not know."""


class CompileError(ValueError):
    """A user's kernel does not compile, or does not define its entry point."""


class DriverError(RuntimeError):
    """A CUDA driver call failed."""
