"""The example pipelines run, and check their own results."""

import os
import socket

import pytest

from tests.helpers import import_peer, run_python

# The number of results that each pipeline checks.
CHECK_COUNTS = {"moe_step": 3, "decode_step": 3, "gradient_step": 4}


def count_matches(result):
    assert result.returncode == 0, result.stderr
    return result.stdout.count("matches the reference")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECK_COUNTS)
def test_a_pipeline_matches_the_reference(name):
    result = run_python("-m", f"graphs.{name}")
    assert count_matches(result) == CHECK_COUNTS[name]
    assert [line.split(":")[0] for line in result.stdout.splitlines()[-2:]] == ["eager", "replay"]


@pytest.mark.parametrize("name", CHECK_COUNTS)
def test_a_pipeline_reports_that_there_is_no_gpu(name):
    result = run_python("-m", f"graphs.{name}", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "needs a Hopper GPU" in result.stderr


@pytest.mark.gpu
def test_custom_ops_with_autograd():
    import_peer("torch")
    assert count_matches(run_python("-m", "graphs.torch_ops")) == 2


@pytest.mark.gpu
def test_two_ranks_equal_one_from_a_cold_shared_cache(tmp_path):
    import_peer("torch")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    result = run_python(*launcher, "-m", "graphs.expert_parallel", env=os.environ | {"CUDRV_CACHE_DIR": str(tmp_path)})
    assert count_matches(result) == 10
    assert list(tmp_path.glob("entries/*/*"))


@pytest.mark.gpu
def test_fp8_training_follows_bfloat16():
    import_peer("torch")
    result = run_python("-m", "graphs.train_moe")
    print(result.stdout)
    assert count_matches(result) == 1
    assert "the final loss is below" in result.stdout
