"""A backward step on two streams, captured once and replayed on new ids: python -m graphs.gradient_step

The gradient of repeat_kv feeds embed_backward on one stream, and group_quantize with dbias on the other.
"""

import ml_dtypes
import numpy as np

import cudrv
from cudrv import reference
from graphs.common import check_result, create_stream, print_times

BATCH, SEQ, VOCAB, HEADS, KV_HEADS, HEAD_DIM = 8, 512, 5000, 8, 2, 128
CHANNELS = KV_HEADS * HEAD_DIM
GROUP_SIZES = [1000, 0, 3096]


def main() -> None:
    stream, side_stream = create_stream(), create_stream()
    rng = np.random.default_rng(0)
    grad = rng.standard_normal((BATCH, HEADS, SEQ, HEAD_DIM)).astype(ml_dtypes.bfloat16)
    dwte, dwpe = np.zeros((VOCAB, CHANNELS), np.float32), np.zeros((SEQ, CHANNELS), np.float32)
    device_grad, device_dwte, device_dwpe = (cudrv.to_device(a, stream=stream) for a in (grad, dwte, dwpe))
    device_ids = cudrv.zeros((BATCH, SEQ), np.int32, stream=stream)
    dkv = cudrv.empty((BATCH, SEQ, KV_HEADS, HEAD_DIM), ml_dtypes.bfloat16, stream=stream)

    def run_step() -> cudrv.GroupQuantized:
        cudrv.repeat_kv_backward(device_grad, KV_HEADS, out=dkv.transpose(0, 2, 1, 3), stream=stream)
        side_stream.wait(stream)
        hidden_grad = dkv.reshape(BATCH, SEQ, CHANNELS)
        cudrv.embed_backward(hidden_grad, device_ids, device_dwte, device_dwpe, stream=side_stream)
        q = cudrv.group_quantize(dkv.reshape(-1, CHANNELS), GROUP_SIZES, columnwise=True, dbias=True, stream=stream)
        stream.wait(side_stream)
        return q

    with cudrv.capture(stream) as graph:
        q = run_step()

    rows = reference.repeat_kv_backward(grad, KV_HEADS).transpose(0, 2, 1, 3).reshape(BATCH, SEQ, CHANNELS)
    for micro_batch in range(3):
        ids = rng.zipf(1.2, (BATCH, SEQ)) % VOCAB
        device_ids.copy_from(ids, stream=stream)
        graph.replay(stream=stream)

        reference.embed_backward(rows, ids, dwte, dwpe)
        dwte_matches = np.allclose(device_dwte.numpy(stream=stream), dwte, atol=1e-3)
        dwpe_matches = np.allclose(device_dwpe.numpy(stream=stream), dwpe, atol=1e-3)
        check_result(dwte_matches and dwpe_matches, f"micro-batch {micro_batch}")
    actual = q.numpy(stream=stream)
    expected = reference.group_quantize(rows.reshape(-1, CHANNELS), GROUP_SIZES, columnwise=True, dbias=True)
    actual_dbias, expected_dbias = np.asarray(actual.dbias, np.float32), np.asarray(expected.dbias, np.float32)
    dbias_matches = np.allclose(actual_dbias, expected_dbias, rtol=2**-7, atol=1e-3)
    check_result(actual.same_bits(expected) and dbias_matches, "FP8 and dbias")
    print_times(run_step, graph, stream)


if __name__ == "__main__":
    main()
