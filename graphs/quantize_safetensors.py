"""Quantizes a checkpoint's matching matrices to FP8, all those of one width in one launch.

python -m graphs.quantize_safetensors model.safetensors '*.mlp.*_proj.weight'
"""

import argparse
import fnmatch
import functools
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from cuda.core import Stream
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

import cudrv
from cudrv import reference, timing

DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}


def find_batches(path: Path, pattern: str) -> list[list[str]]:
    """The names of the matching matrices, in batches of one width and type. Prints those that it skips."""
    batches = defaultdict(list)
    with safe_open(path, "numpy") as file:
        names = file.keys()
        for name in fnmatch.filter(names, pattern):
            shape, dtype = file.get_slice(name).get_shape(), file.get_slice(name).get_dtype()
            if len(shape) in (2, 3) and all(shape) and shape[-1] % 16 == 0 and dtype in DTYPES:
                batches[shape[-1], dtype].append(name)
            else:
                print(
                    f"skipping {name}, {dtype} {shape}: not a bf16, fp16 or fp32 matrix with a multiple of 16 columns"
                )
    if not batches:
        raise ValueError(f"no matrix matches {pattern!r}; the names look like {', '.join(names[:3]) or '(none)'}")
    return list(batches.values())


def load_matrices(path: Path, names: list[str]) -> dict[str, NDArray[Any]]:
    """A 3-D tensor is a stack of experts, each a matrix of its own."""
    matrices: dict[str, NDArray[Any]] = {}
    with safe_open(path, "numpy") as file:
        for name in names:
            tensor = file.get_tensor(name)
            matrices |= {name: tensor} if tensor.ndim == 2 else {f"{name}[{i}]": m for i, m in enumerate(tensor)}
    return matrices


def quantize_batch(matrices: dict[str, NDArray[Any]], options: dict[str, Any], stream: Stream) -> bool:
    """Reports the error and the speed, and returns whether the GPU's result equals the reference."""
    weights = np.concatenate(list(matrices.values()))
    sizes = [len(matrix) for matrix in matrices.values()]
    x = cudrv.to_device(weights, stream=stream)
    y = cudrv.empty(x.shape, np.float32, stream=stream)
    with cudrv.capture(stream) as graph:
        q = cudrv.group_quantize(x, sizes, **options, stream=stream)
        cudrv.group_dequantize(q, dtype=np.float32, out=y, stream=stream)
    graph.replay(stream=stream)

    dequantized = y.numpy(stream=stream)
    expected = reference.group_quantize(weights, sizes, **options)
    is_equal = q.numpy(stream=stream).same_bits(expected)
    is_equal &= dequantized.tobytes() == reference.group_dequantize(expected, dtype=np.float32).tobytes()
    errors = {}
    for (name, matrix), result in zip(matrices.items(), np.split(dequantized, np.cumsum(sizes)[:-1]), strict=True):
        original = matrix.astype(np.float64)
        errors[name] = float(np.linalg.norm(result - original) / (np.linalg.norm(original) or 1))
    worst_name = list(errors)[np.argmax(list(errors.values()))]

    read_bytes, written_bytes = q.layout.traffic(weights.dtype, sizes)
    copy_count = timing.count_operand_sets(read_bytes + written_bytes)
    copies = [x] + [cudrv.to_device(weights, stream=stream) for _ in range(copy_count - 1)]
    calls = [functools.partial(cudrv.group_quantize, copy, sizes, **options, stream=stream) for copy in copies]
    time_us = timing.time_us(calls, stream=stream)
    limit_us = timing.streaming_limit_us(read_bytes, written_bytes, stream=stream)

    print(f"{len(matrices)} matrices of width {weights.shape[1]}, {weights.dtype}, {read_bytes / 1e6:.1f} MB")
    print(f"  {'equal to' if is_equal else 'DIFFERENT from'} the NumPy reference")
    mean_error = np.mean(list(errors.values()))
    print(f"  relative error: mean {mean_error:.2%}, worst {errors[worst_name]:.2%} in {worst_name}")
    gb_per_second = (read_bytes + written_bytes) / time_us / 1e3
    print(f"  {time_us:.1f} us, {gb_per_second:.0f} GB/s, {limit_us / time_us:.0%} of the streaming limit")
    return bool(is_equal)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="a .safetensors file")
    parser.add_argument("pattern", help="tensor names to quantize, with * and ? as in a shell")
    parser.add_argument("--block", choices=("1d", "2d"), default="2d")
    parser.add_argument("--columnwise", action="store_true", help="write the transposed copy too")
    parser.add_argument("--pow2-scales", action="store_true")
    arguments = parser.parse_args(argv)
    try:
        batches = find_batches(arguments.file, arguments.pattern)
        device = cudrv.require_gpu()
    except (OSError, SafetensorError, ValueError, cudrv.GpuUnavailableError) as error:
        parser.exit(1, f"cannot quantize {arguments.file}: {error}\n")
    device.set_current()
    stream = device.create_stream()
    options = {name: getattr(arguments, name) for name in ("block", "columnwise", "pow2_scales")}
    results = [quantize_batch(load_matrices(arguments.file, names), options, stream) for names in batches]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
