"""The checkpoint pipeline in graphs/."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from graphs.quantize_safetensors import find_batches, main
from tests.helpers import make_normal_array


@pytest.fixture
def checkpoint(tmp_path):
    tensors = {
        "0.mlp.up": make_normal_array((1536, 576)),
        "1.mlp.up": make_normal_array((1000, 576), seed=1),
        "0.mlp.experts": make_normal_array((3, 200, 1536), np.float16),
        "0.mlp.bias": make_normal_array(576),
        "0.attention": make_normal_array((576, 576)),
    }
    save_file(tensors, tmp_path / "my model.safetensors")
    return tmp_path / "my model.safetensors"


def test_matrices_are_batched_by_width_and_the_rest_is_reported(checkpoint, capsys):
    assert sorted(find_batches(checkpoint, "*.mlp.*")) == [["0.mlp.experts"], ["0.mlp.up", "1.mlp.up"]]
    assert "skipping 0.mlp.bias" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: None, "no matrix matches 'ffn'"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(path.read_bytes()[:1000]), "header"),
    ],
    ids=["no match", "missing", "truncated"],
)
def test_invalid_input_is_named(checkpoint, capsys, corrupt, message):
    corrupt(checkpoint)
    with pytest.raises(SystemExit, match="1"):
        main([str(checkpoint), "ffn"])
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_every_batch_equals_the_reference(checkpoint, capsys):
    assert main([str(checkpoint), "*.mlp.*", "--columnwise"]) == 0
    assert capsys.readouterr().out.count("equal to the NumPy reference") == 2
