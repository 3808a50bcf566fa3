"""`cudrv quantize` and `read_checkpoint` on files. Without the mark `gpu`, the reference replaces the GPU."""

import json
import os
import resource
import shutil
import signal
import stat
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from cudrv import cli, quantize_command, reference
from cudrv.core.dtypes import BF16, E4M3, F16, F32
from cudrv.formats import safetensors
from cudrv.formats.block_fp8 import SelectionOptions, select_tensors
from cudrv.formats.safetensors import INDEX_NAME, TensorHeader, read_checkpoint
from tests.helpers import assert_same_bits, make_normal_array, run_python

FIRST_SHARD, SECOND_SHARD = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
UP_NAME = "model.layers.1.mlp.up_proj.weight"
SHARDS = {
    FIRST_SHARD: {
        "model.embed_tokens.weight": make_normal_array((256, 128)),
        "model.layers.0.self_attn.q_proj.weight": make_normal_array((128, 128), F32),
        "model.layers.0.self_attn.q_proj.bias": make_normal_array(128),
        "model.layers.0.self_attn.k_proj.weight": make_normal_array((192, 128)),
        "model.layers.0.mlp.down_proj.weight": make_normal_array((128, 384), F16),
    },
    SECOND_SHARD: {
        UP_NAME: make_normal_array((384, 128), seed=1),
        "model.layers.1.mlp.shared_expert_gate.weight": make_normal_array((1, 128)),
        "model.position_ids": np.arange(5),
        "model.temperature": np.array(-np.inf, F32),
        "lm_head.weight": make_normal_array((256, 128), seed=2),
    },
}
TENSORS = SHARDS[FIRST_SHARD] | SHARDS[SECOND_SHARD]
QUANTIZED_NAMES = {"model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.down_proj.weight", UP_NAME}
CONFIG = {"model_type": "llama", "name": "模型"}


def quantize_on_host(weight):
    return reference.group_quantize(weight, block="2d").to_checkpoint()


@pytest.fixture(autouse=True)
def host_quantizer(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(quantize_command, "create_quantizer", lambda: quantize_on_host)


@pytest.fixture
def model(tmp_path):
    directory = tmp_path / "my model"
    directory.mkdir()
    for shard_name, tensors in SHARDS.items():
        save_file(tensors, directory / shard_name)
    write_index(directory)
    (directory / "config.json").write_text(json.dumps(CONFIG))
    (directory / "tokenizer.json").write_text("tokens")
    return directory


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


def write_index(directory, **changes):
    weight_map = {name: shard_name for shard_name, tensors in SHARDS.items() for name in tensors}
    (directory / INDEX_NAME).write_text(json.dumps({"weight_map": weight_map | changes}))


def replace_tensor(directory, name, tensor):
    save_file(SHARDS[SECOND_SHARD] | {name: tensor}, directory / SECOND_SHARD)


def run_quantize(*arguments):
    return cli.main(["quantize", *map(str, arguments)])


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_fails_without_changes(capsys, model, output, message, *options, status=1):
    expected_tree = read_tree(model.parent)
    with pytest.raises(SystemExit) as error:
        run_quantize(model, output, *options)
    assert error.value.code == status
    assert message in capsys.readouterr().err
    assert read_tree(model.parent) == expected_tree


def assert_output_tensors(output, quantized_names):
    expected = dict(TENSORS)
    for name in quantized_names:
        expected[name], expected[f"{name}_scale_inv"] = quantize_on_host(TENSORS[name])
    actual = read_checkpoint(output)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bits(actual[name], tensor, name)


def test_the_output_has_the_tensors_index_config_and_report(model, output, capsys):
    expected_tree = read_tree(model)
    assert run_quantize(model, output) == 0
    assert read_tree(model) == expected_tree
    assert sorted(model.parent.iterdir()) == [model, output]
    assert_output_tensors(output, QUANTIZED_NAMES)

    index, tensors = json.loads((output / INDEX_NAME).read_text()), read_checkpoint(output)
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    config = json.loads((output / "config.json").read_text())
    assert config.pop("quantization_config")["modules_to_not_convert"] == [
        "lm_head",
        "model.embed_tokens",
        "model.layers.0.self_attn.k_proj",
        "model.layers.1.mlp.shared_expert_gate",
    ]
    assert config == CONFIG

    report, progress = capsys.readouterr()
    assert {name for name in TENSORS if f"    {name}\n" in report} == TENSORS.keys() - QUANTIZED_NAMES
    for text in ("output head", "embedding", "router", "not a multiple of 128", "3 of 10 tensors quantized"):
        assert text in report
    assert "100%" in progress


@pytest.mark.gpu
def test_the_gpu_writes_the_reference_s_bits_without_importing_a_framework(model, output):
    script = "import sys, cudrv.cli; cudrv.cli.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    result = run_python("-c", script, "quantize", model, output, "--partial-blocks")
    assert result.returncode == 0, result.stderr
    assert_output_tensors(output, {*QUANTIZED_NAMES, "model.layers.0.self_attn.k_proj.weight"})


def test_options_change_the_selection(model, output):
    run_quantize(model, output, "--partial-blocks", "--skip", "*.1.mlp.*", "--skip", "*q_proj*")
    assert_output_tensors(output, {"model.layers.0.self_attn.k_proj.weight", "model.layers.0.mlp.down_proj.weight"})


def test_a_single_file_gets_no_index(model, output):
    save_file(TENSORS, model / "model.safetensors")
    run_quantize(model, output)
    assert sorted(path.name for path in output.iterdir()) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert_output_tensors(output, QUANTIZED_NAMES)


def test_a_cache_snapshot_of_symlinks_gives_plain_files_and_no_other_weights(model, output, tmp_path, capsys):
    for name in ("templates/tool.jinja", "original/consolidated.pth", "pytorch_model.bin", ".git/HEAD"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    (tmp_path / "blobs").mkdir()
    for index, path in enumerate([path for path in model.rglob("*") if path.is_file()]):
        blob = path.rename(tmp_path / "blobs" / str(index))
        blob.chmod(0o400)
        path.symlink_to(blob.relative_to(path.parent, walk_up=True))
    os.mkfifo(model / "pipe")
    expected_blobs = read_tree(tmp_path / "blobs")

    previous_umask = os.umask(0o027)
    try:
        run_quantize(model, output)
    finally:
        os.umask(previous_umask)
    assert read_tree(tmp_path / "blobs") == expected_blobs
    assert_output_tensors(output, QUANTIZED_NAMES)
    file_names = [FIRST_SHARD, SECOND_SHARD, INDEX_NAME, "config.json", "tokenizer.json", "templates/tool.jinja"]
    modes = {
        str(path.relative_to(output)): stat.filemode(path.lstat().st_mode) for path in [output, *output.rglob("*")]
    }
    assert modes == dict.fromkeys(file_names, "-rw-r-----") | dict.fromkeys([".", "templates"], "drwxr-x---")
    assert (output / "templates/tool.jinja").read_text() == "templates/tool.jinja"
    assert "not copied: original/consolidated.pth, pytorch_model.bin\n" in capsys.readouterr().out


def test_a_shard_is_released_before_the_next_is_written(model, output, monkeypatch):
    references, live_counts = [], []
    write_shard = safetensors.write_shard

    def record_shard(path, tensors):
        live_counts.append(sum(each() is not None for each in references))
        references.extend(map(weakref.ref, tensors.values()))
        write_shard(path, tensors)

    monkeypatch.setattr(safetensors, "write_shard", record_shard)
    run_quantize(model, output)
    assert live_counts == [0, 0]


def write_config(directory, **fields):
    (directory / "config.json").write_text(json.dumps(CONFIG | fields))


INVALID_MODELS = {
    "not a directory with model.safetensors": shutil.rmtree,
    f"lacks these shards: {SECOND_SHARD}": lambda model: (model / SECOND_SHARD).unlink(),
    f"{SECOND_SHARD} is truncated": lambda model: os.truncate(model / SECOND_SHARD, 100_000),
    f"{FIRST_SHARD} is truncated": lambda model: os.truncate(model / FIRST_SHARD, 0),
    "index.json is not valid JSON": lambda model: os.truncate(model / INDEX_NAME, 30),
    "has no 'weight_map'": lambda model: (model / INDEX_NAME).write_text("{}"),
    "lists 'extra' in": lambda model: write_index(model, extra=FIRST_SHARD),
    "is in both": lambda model: replace_tensor(model, "model.embed_tokens.weight", np.zeros(1)),
    "config.json'": lambda model: (model / "config.json").unlink(),
    "must hold a JSON object": lambda model: (model / "config.json").write_text("[]"),
    "merges.txt": lambda model: (model / "merges.txt").symlink_to("missing blob"),
    "has a quantization_config": lambda model: write_config(model, quantization_config={"quant_method": "awq"}),
    "already quantized: it has the float8": lambda model: replace_tensor(model, UP_NAME, np.zeros((128, 128), E4M3)),
    "model_type is 'zamba2'": lambda model: write_config(model, model_type="zamba2"),
    "which is not supported": lambda model: write_config(model, is_encoder_decoder=True),
}


@pytest.mark.parametrize("message", INVALID_MODELS)
def test_an_invalid_model_is_named_before_any_work(model, output, capsys, monkeypatch, message):
    monkeypatch.setattr(quantize_command, "create_quantizer", lambda: pytest.fail("the GPU was requested"))
    INVALID_MODELS[message](model)
    assert_fails_without_changes(capsys, model, output, message)


@pytest.mark.parametrize(
    "shard_name",
    ["../outside.safetensors", "{}/outside.safetensors", "config.json", "..", "", "a\0.safetensors", 3, []],
)
def test_a_shard_name_cannot_leave_the_directory(model, output, capsys, shard_name):
    save_file({"extra": np.zeros(1)}, model.parent / "outside.safetensors")
    write_index(model, extra=shard_name.format(model.parent) if isinstance(shard_name, str) else shard_name)
    assert_fails_without_changes(capsys, model, output, "a shard name must end in .safetensors, and have no directory")


@pytest.mark.parametrize("value", [np.nan, np.inf, pytest.param(-np.inf, marks=pytest.mark.gpu), -np.nan, -np.inf])
def test_a_non_finite_weight_is_located(model, output, capsys, value):
    weight = TENSORS[UP_NAME].copy()
    weight[300, 7] = value
    replace_tensor(model, UP_NAME, weight)
    assert_fails_without_changes(capsys, model, output, f"'{UP_NAME}' holds {value} at index (300, 7)")


def test_a_selection_of_nothing_is_an_error(model, output, capsys):
    assert_fails_without_changes(capsys, model, output, "no tensor of", "--skip", "*")
    assert_fails_without_changes(capsys, model, output, "'*.ffn.*', which matches no tensor", "--skip", "*.ffn.*")


def test_existing_paths_and_the_input_are_never_written(model, output, tmp_path, capsys):
    output.mkdir()
    (tmp_path / "dangling").symlink_to("missing")
    (tmp_path / "alias").symlink_to(model)
    for path in (model, output, model / "config.json", tmp_path / "dangling"):
        assert_fails_without_changes(capsys, model, path, "already exists")
    assert_fails_without_changes(capsys, model, tmp_path / "alias/fp8", "is inside the model directory")
    assert_fails_without_changes(capsys, model, tmp_path / "missing/fp8", "is not a directory")


def test_an_output_that_appears_during_the_run_is_kept(model, output, monkeypatch):
    monkeypatch.setattr(safetensors, "write_index", lambda *arguments: output.write_text("another run"))
    with pytest.raises(SystemExit, match="1"):
        run_quantize(model, output)
    assert output.read_text() == "another run"
    assert sorted(model.parent.iterdir()) == [model, output]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_after_the_first_shard_leaves_nothing(model, output, capsys, monkeypatch, request, signal_number):
    # The test runner may have inherited an ignored signal.
    handler = signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL
    previous_handler = signal.signal(signal_number, handler)
    request.addfinalizer(lambda: signal.signal(signal_number, previous_handler))

    def quantize_or_signal(weight):
        if weight.shape == TENSORS[UP_NAME].shape:
            assert list(model.parent.glob(f".cudrv-partial-*/*/{FIRST_SHARD}"))
            signal.raise_signal(signal_number)
        return quantize_on_host(weight)

    monkeypatch.setattr(quantize_command, "create_quantizer", lambda: quantize_or_signal)
    assert_fails_without_changes(capsys, model, output, "", status=128 + signal_number)
    assert signal.getsignal(signal_number) == handler


def test_too_little_free_space_is_reported_first(model, output, capsys, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert_fails_without_changes(capsys, model, output, "has 1,000")


def test_a_failed_write_leaves_nothing(model, output, capsys, monkeypatch):
    write_shard = safetensors.write_shard

    def write_under_size_limit(path, tensors):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]) if path.name == SECOND_SHARD else limits)
        try:
            write_shard(path, tensors)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(safetensors, "write_shard", write_under_size_limit)
    assert_fails_without_changes(capsys, model, output, f"cannot write {SECOND_SHARD}")


@pytest.mark.parametrize("package", ["safetensors", "tqdm"])
def test_a_missing_package_names_the_extra(model, output, capsys, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert_fails_without_changes(capsys, model, output, "extra 'checkpoint'")


def test_without_a_gpu_nothing_is_written(model, output):
    result = run_python("-m", "cudrv", "quantize", model, output, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stderr.startswith("cudrv quantize: ")) == (1, True)
    assert list(model.parent.iterdir()) == [model]


def test_read_checkpoint_selects_by_pattern(model):
    assert read_checkpoint(str(model), "*.mlp.*_proj.*").keys() == {UP_NAME, "model.layers.0.mlp.down_proj.weight"}
    with pytest.raises(ValueError, match="pattern is 'ffn', which matches no tensor"):
        read_checkpoint(model, "ffn")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"mlp.gate.weight": (8, 128), "mlp.gate_proj.weight": (128, 128)}, "starts or ends with"),
        ({"mlp.c_proj.weight": (128, 128)}, "not a known"),
        ({"visual.mlp.up_proj.weight": (128, 128)}, "vision"),
        ({"mlp.up_proj.weight": (128, 100)}, "multiple of 16"),
        ({"mlp.up_proj.weight": (0, 128)}, "empty"),
        ({"mlp.experts.0.gate_proj.weight": (192, 128), "mlp.experts.0.down_proj.weight": (128, 192)}, "share a block"),
        ({"mlp.experts.gate_up_proj": (4, 128, 256), "mlp.experts.down_proj": (4, 256, 64)}, "share a block"),
        ({"mlp.experts.gate_up_proj": (4, 256, 256), "mlp.experts.down_proj": (4, 128, 256)}, "transposed"),
        ({"mlp.experts.0.up_proj.weight": (128, 128), "mlp.experts.0.up_proj.bias": (128,)}, "biases"),
    ],
)
def test_what_transformers_cannot_load_stays_unquantized_under_every_option(shapes, message):
    headers = {f"model.layers.0.{name}": TensorHeader(shape, BF16) for name, shape in shapes.items()}
    selection = select_tensors(CONFIG, headers, SelectionOptions(partial_blocks=True, fused_experts=True))
    assert selection.skip_reasons.keys() == headers.keys()
    assert message in selection.skip_reasons[list(headers)[-1]]
    assert all(name.startswith(tuple(selection.modules_to_not_convert)) for name in headers)
