"""Times `load_gguf` against plain copies of the same bytes, and `from_float` on a device matrix.

python -m tools.bench.gguf_load FILE
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from cuda.bindings import driver
from cuda.core import Stream

import cudrv
from cudrv.core.dtypes import FLOAT_TYPES, U8
from cudrv.formats.gguf import read_model
from cudrv.ops.common.rounding import HostArray
from cudrv.ops.gguf.block_encoding import QUANTIZER_TYPES
from cudrv.ops.gguf.weight_formats import FORMATS
from cudrv.runtime.driver import check
from cudrv.runtime.memory import get_pool
from cudrv.runtime.scope import StreamScope

LOAD_REPEATS = 3
QUANTIZE_REPEATS = 20
QUANTIZE_SHAPE = 4096, 4096


def measure_peak_bytes[Result](function: Callable[[], Result], counter: str, stream: Stream) -> tuple[Result, int]:
    """Returns the result, and the peak of the pool's "USED" or "RESERVED" bytes during the call."""
    pool = get_pool(StreamScope(stream).context)
    attribute = getattr(driver.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{counter}_MEM_HIGH")
    check(driver.cuMemPoolSetAttribute(pool.handle, attribute, driver.cuuint64_t(0)))
    result = function()
    return result, int(check(driver.cuMemPoolGetAttribute(pool.handle, attribute)))


def measure_seconds(function: Callable[[], object], stream: Stream) -> float:
    """Includes the wait for the stream, but not the release of the result."""
    start = time.perf_counter()
    _result = function()
    cudrv.synchronize(stream)
    return time.perf_counter() - start


def measure_load_seconds(function: Callable[[], object], stream: Stream) -> float:
    """The median time of a call that starts with an empty pool, as a program's first load does."""
    durations = []
    for _ in range(LOAD_REPEATS):
        cudrv.empty_cache()
        durations.append(measure_seconds(function, stream))
    return statistics.median(durations)


def map_tensor_bytes(path: Path) -> list[HostArray]:
    tensors, _ = read_model(path, FORMATS)
    return [tensor.data.reshape(-1).view(U8) for tensor in tensors.values()]


def report_loading(path: Path, stream: Stream) -> None:
    resident_bytes = np.concatenate(map_tensor_bytes(path))
    load_model = functools.partial(cudrv.load_gguf, path, progress=False, stream=stream)
    first_seconds = measure_seconds(load_model, stream)
    load_seconds = measure_load_seconds(load_model, stream)
    parse_seconds = measure_seconds(lambda: read_model(path, FORMATS), stream)
    print(f"{path.name}: {resident_bytes.nbytes / 1e9:.2f} GB of tensors")
    print(f"load_gguf: {load_seconds:.3f} s, of which parsing {parse_seconds:.3f} s; first call {first_seconds:.3f} s")

    def copy_mapped_file() -> list[cudrv.DeviceArray]:
        return [cudrv.to_device(data, stream=stream) for data in map_tensor_bytes(path)]

    copies = {
        "one copy from pageable memory": lambda: cudrv.to_device(resident_bytes, stream=stream),
        "a copy per tensor from the mapped file, with parsing": copy_mapped_file,
    }
    for name, copy in copies.items():
        copy_seconds = measure_load_seconds(copy, stream)
        print(f"{name}: {copy_seconds:.3f} s; load_gguf takes {load_seconds / copy_seconds:.2f} times that")

    cudrv.empty_cache()
    model, peak_bytes = measure_peak_bytes(load_model, "RESERVED", stream)
    model_bytes = sum(tensor.nbytes for tensor in model.values())
    print(f"device memory: {model_bytes / 1e9:.2f} GB, and at the peak {(peak_bytes - model_bytes) / 1e6:.0f} MB more")


def report_quantization(stream: Stream) -> None:
    values = np.random.default_rng(0).standard_normal(QUANTIZE_SHAPE, np.float32)
    for dtype in FLOAT_TYPES:
        matrix = cudrv.to_device(values.astype(dtype), stream=stream)
        for quant in QUANTIZER_TYPES:
            quantize = functools.partial(cudrv.QuantizedWeight.from_float, matrix, quant, stream=stream)
            seconds = statistics.median(measure_seconds(quantize, stream) for _ in range(QUANTIZE_REPEATS))
            print(f"from_float {QUANTIZE_SHAPE} {dtype} to {quant}: {seconds * 1e3:.3f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a .gguf model, or any of its shards")
    arguments = parser.parse_args()
    device = cudrv.require_gpu()
    device.set_current()
    stream = device.create_stream()
    print(device.name)
    report_loading(arguments.file, stream)
    report_quantization(stream)


if __name__ == "__main__":
    main()
