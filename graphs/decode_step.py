"""A decode step, captured once and replayed as the position advances: python -m graphs.decode_step

cudrv has no attention kernel, so the embedding substitutes for the KV heads, and the repeated heads for attention's
output.
"""

import ml_dtypes
import numpy as np

import cudrv
from cudrv import reference
from graphs.common import check_result, create_stream, print_times

BATCH, VOCAB, POSITIONS, HEADS, KV_HEADS, HEAD_DIM, FEATURES = 4, 5000, 512, 16, 4, 128, 2048


def main() -> None:
    stream = create_stream()
    rng = np.random.default_rng(0)
    wte, wpe = (rng.standard_normal((n, KV_HEADS * HEAD_DIM)).astype(ml_dtypes.bfloat16) for n in (VOCAB, POSITIONS))
    weight = reference.QuantizedWeight.from_float(rng.standard_normal((FEATURES, HEADS * HEAD_DIM)) / 64, "q5_0")
    device_weight = cudrv.QuantizedWeight.from_blocks(weight.blocks, weight.quant, weight.shape, stream=stream)
    device_wte, device_wpe = cudrv.to_device(wte, stream=stream), cudrv.to_device(wpe, stream=stream)
    device_ids, device_start = (cudrv.zeros(shape, np.int32, stream=stream) for shape in ((BATCH, 1), BATCH))

    def run_step() -> cudrv.DeviceArray:
        hidden = cudrv.embed(device_ids, device_wte, device_wpe, start=device_start, stream=stream)
        attn = cudrv.repeat_kv(hidden.reshape(BATCH, KV_HEADS, 1, HEAD_DIM), HEADS, stream=stream)
        out: cudrv.DeviceArray = cudrv.project_heads(attn, device_weight, stream=stream)
        return out

    with cudrv.capture(stream) as graph:
        out = run_step()

    prompt_lengths = rng.integers(0, 100, BATCH)
    for position in range(3):
        ids, start = rng.integers(0, VOCAB, (BATCH, 1)), prompt_lengths + position
        device_ids.copy_from(ids, stream=stream)
        device_start.copy_from(start, stream=stream)
        graph.replay(stream=stream)

        kv = reference.embed(ids, wte, wpe, start=start).reshape(BATCH, KV_HEADS, 1, HEAD_DIM)
        expected = reference.project_heads(reference.repeat_kv(kv, HEADS), weight).astype(np.float32)
        actual = out.numpy(stream=stream).astype(np.float32)
        check_result(np.allclose(actual, expected, rtol=2**-7, atol=1e-4), f"positions {start.tolist()}")
    print_times(run_step, graph, stream)


if __name__ == "__main__":
    main()
