"""Reading .gguf models: shards, invalid files, and `load_gguf`."""

import struct

import gguf
import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.dtypes import BF16, F16, F32, U8
from cudrv.formats.gguf import read_model
from cudrv.ops.gguf import packing
from cudrv.ops.gguf.weight_formats import FORMATS
from cudrv.runtime.scope import StreamScope
from tests.helpers import assert_same_bits, get_used_bytes, make_dry_run, make_normal_array, make_random_weight
from tests.ops.gguf.test_formats import assert_same_weight, make_expert_weight
from tools.bench.gguf_load import measure_peak_bytes

TYPES = gguf.GGMLQuantizationType
WEIGHTS = {
    "token_embd.weight": make_random_weight("q5_0", (40, 96)),
    "blk.0.ffn_up_exps.weight": make_expert_weight("q4_k", (3, 20, 256)),
    "blk.0.ffn_gate_inp.weight": make_random_weight("bf16", (3, 256)),
    "output.weight": make_random_weight("q6_k", (17, 512)),
}
ARRAYS = {
    "output_norm.weight": make_normal_array(96, F32),
    "blk.0.attn_q.bias": make_normal_array(40, BF16),
    "blk.0.ssm_conv1d.weight": make_normal_array((6, 4), F16),
    "patch_embd.weight": make_normal_array((2, 3, 2, 8), F32),
}
METADATA = {
    "general.architecture": "llama",
    "llama.block_count": 1,
    "llama.rope.freq_base": 10000.0,
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.ggml.tokens": ["a", "é", ""],
    "tokenizer.ggml.token_type": [1, 1, 3],
}


def write_model(path, extra_tensors=(), **options):
    """Returns the path of each shard. An extra tensor is a name, its bytes by row, and its type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in list(METADATA.items())[1:]:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in WEIGHTS.items():
        writer.add_tensor(name, weight.blocks.reshape(*weight.shape[:-1], -1), raw_dtype=TYPES[weight.quant.upper()])
    for name, array in ARRAYS.items():
        ggml_type = {F32: TYPES.F32, F16: TYPES.F16, BF16: TYPES.BF16}[array.dtype]
        writer.add_tensor(name, array.view(U8), raw_dtype=ggml_type)
    for name, data, ggml_type in extra_tensors:
        writer.add_tensor(name, data, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def relabel_tensor(path, name, ggml_type):
    field = next(tensor.field for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, field.offset + sum(part.nbytes for part in field.parts[:4]), ggml_type)
    path.write_bytes(data)


def assert_refused(path, error, message):
    """An export's stream allocates nothing, so this error precedes every copy."""
    with pytest.raises(error, match=message):
        cudrv.load_gguf(path, stream=make_dry_run())


@pytest.fixture
def model_path(tmp_path):
    (path,) = write_model(tmp_path / "módel 1.gguf")
    return path


@pytest.fixture
def shard_paths(tmp_path):
    """Four shards, of which the first holds only metadata."""
    return write_model(tmp_path / "model.gguf", split_max_tensors=3, small_first_shard=True)


def test_metadata_is_plain_python_values(model_path):
    _, metadata = read_model(model_path, FORMATS)
    assert repr(metadata) == repr(METADATA)


@pytest.mark.parametrize("open_file", [str, lambda path: path, gguf.GGUFReader])
def test_any_shard_gives_the_whole_model(shard_paths, open_file):
    assert len(shard_paths) == 4
    for file in map(open_file, shard_paths):
        tensors, metadata = read_model(file, FORMATS)
        assert list(tensors) == [*WEIGHTS, *ARRAYS]
        assert metadata.items() >= METADATA.items()
        for name, expected in WEIGHTS.items():
            actual = reference.QuantizedWeight.from_gguf(file, name)
            assert (actual.quant, actual.shape) == (expected.quant, expected.shape)
            assert_same_bits(actual.blocks, expected.blocks)


def test_shards_are_found_beside_a_symbolic_link(shard_paths, tmp_path):
    (tmp_path / "blobs").mkdir()
    for index, path in enumerate(shard_paths):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(index)))
    assert len(read_model(shard_paths[1], FORMATS)[0]) == 8


def test_a_missing_shard_is_named(shard_paths):
    shard_paths[2].unlink()
    message = "missing: model-00003-of-00004.gguf$"
    assert_refused(shard_paths[0], FileNotFoundError, message)
    with pytest.raises(FileNotFoundError, match=message):
        reference.QuantizedWeight.from_gguf(shard_paths[1], "output.weight")
    assert reference.QuantizedWeight.from_gguf(shard_paths[1], "token_embd.weight").shape == (40, 96)


def test_a_renamed_shard_is_refused(shard_paths):
    path = shard_paths[1].rename(shard_paths[1].with_name("renamed.gguf"))
    assert_refused(path, ValueError, "shard 2 of 4 by its metadata; its name must end with '-00002-of-00004.gguf'")


def test_a_shard_under_the_name_of_another_is_refused(shard_paths):
    shard_paths[2].write_bytes(shard_paths[1].read_bytes())
    assert_refused(shard_paths[0], ValueError, "00003-of-00004.gguf' is shard 2 of 4.*must be shard 3 of 4")


def test_a_shard_of_another_model_is_refused(shard_paths, tmp_path):
    extra_tensors = [("extra", np.zeros(8, F32), TYPES.F32)]
    other_paths = write_model(tmp_path / "other.gguf", extra_tensors, split_max_tensors=3, small_first_shard=True)
    other_paths[3].replace(shard_paths[3])
    assert_refused(shard_paths[0], ValueError, "hold 9 tensors; split.tensors.count is 8")


@pytest.mark.parametrize("shard_index", [0, 1])
def test_a_truncated_shard_is_named(shard_paths, shard_index):
    path = shard_paths[shard_index]
    data = path.read_bytes()
    # The last bytes of a file may be padding.
    for length in range(0, len(data) - gguf.GGUF_DEFAULT_ALIGNMENT, 1 + len(data) // 40):
        path.write_bytes(data[:length])
        assert_refused(shard_paths[3], ValueError, f"{path.name}' is not a whole GGUF file")


def test_a_missing_tensor_is_named(shard_paths):
    with pytest.raises(ValueError, match=r"no tensor 'input'; its supported tensors are: token_embd\.weight, "):
        reference.QuantizedWeight.from_gguf(shard_paths[0], "input")


def test_a_vector_is_not_a_weight(model_path):
    with pytest.raises(ValueError, match=r"'output_norm\.weight' of shape \(96,\) cannot be loaded"):
        reference.QuantizedWeight.from_gguf(model_path, "output_norm.weight")


def test_an_unsupported_type_is_named(tmp_path):
    (path,) = write_model(tmp_path / "model.gguf", [("small", np.zeros((2, 66), U8), TYPES.IQ2_XXS)])
    message = "'small' has type IQ2_XXS; the supported types are Q4_0, .*Q4_K, .*F32$"
    assert_refused(path, ValueError, message)
    with pytest.raises(ValueError, match=message):
        reference.QuantizedWeight.from_gguf(path, "small")
    assert reference.QuantizedWeight.from_gguf(path, "output.weight").quant == "q6_k"


@pytest.mark.parametrize(
    ("ggml_type", "message"),
    [
        (TYPES.Q8_0, r"stores 2656 bytes for 'token_embd\.weight'; its type Q8_0 and shape \(40, 96\) need 4080"),
        (TYPES.Q4_K, "not a multiple of Q4_K block size"),
        (999, "999.* is not a valid"),
    ],
)
def test_a_mislabelled_tensor_is_refused(model_path, ggml_type, message):
    relabel_tensor(model_path, "token_embd.weight", ggml_type)
    assert_refused(model_path, ValueError, message)


def test_a_big_endian_file_is_refused(tmp_path):
    (path,) = write_model(tmp_path / "model.gguf", endianess=gguf.GGUFEndian.BIG)
    assert_refused(path, ValueError, "big-endian")


def test_a_file_argument_of_another_type_is_named():
    assert_refused(b"GGUF", TypeError, "file is a bytes; it must be a path")


@pytest.mark.gpu
def test_a_split_model_loads_with_one_wait(stream, shard_paths, monkeypatch):
    waits = []
    synchronize = StreamScope.synchronize
    monkeypatch.setattr(StreamScope, "synchronize", lambda scope: waits.append(synchronize(scope)))
    model = cudrv.load_gguf(shard_paths[2], stream=stream)
    assert len(waits) == 1
    assert list(model) == [*WEIGHTS, *ARRAYS]
    assert model.metadata.items() >= METADATA.items()
    for name, expected in WEIGHTS.items():
        assert_same_weight(model[name], expected, stream)
        assert_same_weight(cudrv.QuantizedWeight.from_gguf(shard_paths[0], name, stream=stream), expected, stream)
    for name, expected in ARRAYS.items():
        assert_same_bits(model[name].numpy(stream=stream), expected)
    with pytest.raises(TypeError):
        model["output.weight"] = None


@pytest.mark.gpu
def test_each_weight_has_its_own_float16_flag(stream, tmp_path):
    matrices = {"before": 1.0, "large": 1e6, "after": 1.0}
    extra_tensors = [(name, np.full((16, 64), value, F32), TYPES.F32) for name, value in matrices.items()]
    (path,) = write_model(tmp_path / "model.gguf", extra_tensors)
    model = cudrv.load_gguf(path, stream=stream)
    assert [model[name].exceeds_fp16 for name in matrices] == [False, True, False]


@pytest.mark.gpu
def test_a_quantized_vector_is_loaded_as_float32(stream, tmp_path):
    weight = make_random_weight("q8_0", (1, 64))
    (path,) = write_model(tmp_path / "model.gguf", [("vector", weight.blocks.reshape(-1), TYPES.Q8_0)])
    vector = cudrv.load_gguf(path, stream=stream)["vector"]
    assert_same_bits(vector.numpy(stream=stream), reference.dequantize_rows(weight)[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("progress", "is_shown"), [(None, False), (False, False), (True, True)])
def test_the_progress_bar_is_optional(stream, model_path, capsys, progress, is_shown):
    cudrv.load_gguf(model_path, progress=progress, stream=stream)
    assert ("100%" in capsys.readouterr().err) == is_shown


@pytest.mark.gpu
def test_loading_needs_only_the_staging_buffer_beside_the_model(stream, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "STAGING_BYTES", 1 << 20)
    blocks = make_random_weight("q4_k", (8192, 4096)).blocks
    (path,) = write_model(tmp_path / "model.gguf", [("large", blocks.reshape(8192, -1), TYPES.Q4_K)])
    initial_bytes = get_used_bytes(stream)
    model, peak_bytes = measure_peak_bytes(lambda: cudrv.load_gguf(path, stream=stream), "USED", stream)
    assert peak_bytes - initial_bytes < model["large"].nbytes + blocks.nbytes // 2
