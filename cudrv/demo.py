"""`cudrv demo`: the main job, from end to end."""

import functools
from typing import Any

import numpy as np
from cuda.core import Device
from numpy.typing import NDArray

import cudrv
from cudrv import reference, timing
from cudrv.core.dtypes import BF16, F32, I32
from cudrv.core.plan import DeviceProperties
from cudrv.ops.fp8.spec import TILE
from cudrv.runtime import compiler
from cudrv.runtime.dry_run import DryRun

EXPERTS, ROWS, COLUMNS = 32, 8192, 2048


def run() -> int:
    """Quantize a mixture-of-experts batch, replay it with new group sizes, check it and time it."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, COLUMNS), F32).astype(BF16)
    popularity = rng.dirichlet(np.ones(EXPERTS))
    routings = {
        "jagged": (rng.multinomial(ROWS // TILE, popularity) * TILE).astype(I32),
        "ragged": rng.multinomial(ROWS, rng.permutation(popularity)).astype(I32),
    }
    print(f"{ROWS} x {COLUMNS} bf16 tokens over {EXPERTS} experts, to FP8 e4m3 in 1 x 128 blocks, both directions")
    try:
        device = cudrv.require_gpu()
    except cudrv.GpuUnavailableError as error:
        print(f"No usable GPU: {error}.")
        return _without_gpu(x, routings["ragged"])
    return _on_gpu(device, x, routings)


def _on_gpu(device: Device, x_host: NDArray[Any], routings: dict[str, NDArray[Any]]) -> int:
    print(f"GPU: {device.name}")
    device.set_current()
    stream = device.create_stream()
    x, sizes = cudrv.to_device(x_host, stream=stream), cudrv.zeros(EXPERTS, I32, stream=stream)
    with cudrv.capture(stream) as graph:
        q = cudrv.group_quantize(x, sizes, columnwise=True, stream=stream)

    for name, routing in routings.items():
        sizes.copy_from(routing, stream=stream)
        graph.replay(stream=stream)
        expected = reference.group_quantize(x_host, reference.DeviceSizes(routing), columnwise=True)
        if not q.numpy(stream=stream).same_bits(expected):
            print(f"{name} routing: the result DIFFERS from the NumPy reference")
            return 1

        read, written = q.layout.traffic(BF16, routing.tolist())
        calls = [
            functools.partial(
                cudrv.group_quantize, cudrv.to_device(x_host, stream=stream), sizes, columnwise=True, stream=stream
            )
            for _ in range(timing.count_operand_sets(read + written))
        ]
        us, limit = timing.time_us(calls, stream=stream), timing.streaming_limit_us(read, written, stream=stream)
        print(
            f"{name} routing, {routing.min()} to {routing.max()} rows an expert: replay equals the reference; "
            f"{us:.1f} us, {(read + written) / us / 1e3:.0f} GB/s, {limit / us:.0%} of the streaming limit"
        )
    return 0


def _without_gpu(x: NDArray[Any], routing: NDArray[Any]) -> int:
    q = reference.group_quantize(x, reference.DeviceSizes(routing), columnwise=True)
    dry_run = DryRun(DeviceProperties())
    operands = (cudrv.empty(array.shape, array.dtype, stream=dry_run) for array in (x, routing))
    cudrv.group_dequantize(cudrv.group_quantize(*operands, columnwise=True, stream=dry_run), stream=dry_run)
    for variant in (launch.variant for _, plan in dry_run.steps for launch in plan.launches):
        print(f"Compiled {variant.kernel} for {compiler.ARCH}: a cubin of {len(compiler.get_cubin(variant))} bytes.")
    error = np.linalg.norm(reference.group_dequantize(q, dtype=F32) - x.astype(F32)) / np.linalg.norm(x.astype(F32))
    print(f"The NumPy reference quantized and dequantized the batch, with a relative error of {error:.2%}.")
    print("No kernel ran, and nothing was timed.")
    return 0
