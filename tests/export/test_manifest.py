"""A manifest with a valid checksum is still only data: an invalid step is a BundleError."""

import pytest

import cudrv
from cudrv import cli
from cudrv.export.manifest import FILE_NAME, read_manifest, serialize_manifest


@pytest.fixture
def bundle_directory(tmp_path):
    tokens = ["repeat_kv", "kv=float16:1x2xTx64", "num_heads=4", "--max-token-count", "100"]
    assert cli.main(["export", *tokens, "--out", str(tmp_path)]) == 0
    return tmp_path / "repeat_kv"


def test_a_variable_step_has_the_documented_form(bundle_directory):
    (step,) = read_manifest(bundle_directory)["steps"]
    assert list(step) == ["name", "waits", "operands", "max_token_count", "size_classes"]
    assert step["operands"][0] == {
        "name": "kv",
        "shape": [1, 2, "token_count", 64],
        "dtype": "float16",
        "strides": [["multiply", "token_count", 128], ["multiply", "token_count", 64], 64, 1],
        "aligned": True,
        "bytes": ["multiply", "token_count", 256],
        "max_bytes": 25600,
        "use": "read",
    }
    assert step["size_classes"][0] == {"conditions": [["less", "token_count", 1]], "launches": []}
    assert step["size_classes"][1]["conditions"] == []


def set_grid(step, expression):
    step["size_classes"][1]["launches"][0]["grid"][0] = expression


def set_field(step, value):
    step["size_classes"][1]["launches"][0]["arguments"][0]["fields"][0]["value"] = value


@pytest.mark.parametrize(
    ("edit_step", "message"),
    [
        (lambda step: set_grid(step, "batch_size"), "is not an expression"),
        (lambda step: set_grid(step, ["power", "token_count", 2]), "is not an expression"),
        (lambda step: set_grid(step, ["add", "token_count"]), "is not an expression"),
        (lambda step: set_grid(step, 1.5), "is not an expression"),
        (lambda step: set_grid(step, ["subtract", 50, "token_count"]), "at token_count 50: a grid dimension"),
        (lambda step: set_grid(step, ["remainder", 9, ["subtract", "token_count", 7]]), "7: a size is divided by zero"),
        (lambda step: set_grid(step, ["multiply", "token_count", 2**62]), "2: a size does not fit in int64"),
        (lambda step: set_field(step, {"type": "int8", "value": ["add", "token_count", 28]}), "100: kv must be from"),
        (lambda step: set_field(step, {"type": "pointer", "operand": "y", "offset": 0}), "'y'.* is not an operand"),
        (lambda step: step["size_classes"].pop(), "token_count 1 is in no size class"),
        (lambda step: step["size_classes"].append(step["size_classes"][0]), "size class 2 has no token count"),
        (lambda step: step.update(max_token_count=2**40), "max_token_count is"),
        (lambda step: step.pop("operands"), "operands"),
    ],
)
def test_an_invalid_step_is_rejected(bundle_directory, edit_step, message):
    manifest = read_manifest(bundle_directory)
    edit_step(manifest["steps"][0])
    (bundle_directory / FILE_NAME).write_bytes(serialize_manifest(manifest))
    with pytest.raises(cudrv.BundleError, match=f"has an invalid step: .*{message}"):
        cudrv.load_bundle(bundle_directory)
