"""transformers loads what `cudrv quantize` writes, as FP8 and dequantized, with exactly the reference's values."""

import numpy as np
import pytest

import cudrv
from cudrv import cli, quantize_command, reference
from cudrv.core.dtypes import BF16, E4M3, F32
from tests.helpers import assert_same_bits, import_peer

SIZES = {
    "vocab_size": 384,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
# With 11 experts, lexical order differs from numeric order.
QWEN = {"model_type": "qwen3_moe", "num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 3}
# The config, whether the input has 3-D experts, the options, and the expected number of FP8 parameters.
CASES = {
    "llama": ({"model_type": "llama", "attention_bias": True}, False, [], 14),
    "tied head": ({"model_type": "llama", "tie_word_embeddings": True}, False, ["--skip", "*.0.mlp.*"], 11),
    "odd MLP": ({"model_type": "llama", "intermediate_size": 192}, False, [], 8),
    "width 576": ({"model_type": "llama", "hidden_size": 576}, False, ["--partial-blocks"], 14),
    "qwen": (QWEN, False, [], 12),
    "qwen split": (QWEN, True, [], 12),
    "qwen fused": (QWEN, True, ["--fused-experts"], 12),
    "qwen odd experts": (QWEN | {"moe_intermediate_size": 192}, False, [], 8),
    "qwen odd fused": (QWEN | {"moe_intermediate_size": 192}, True, ["--fused-experts", "--partial-blocks"], 12),
    "mixtral": (MIXTRAL, False, [], 12),
    "mixtral split": (MIXTRAL, True, [], 12),
    "mixtral skip": (MIXTRAL, False, ["--skip", "*.1.*.experts.2.w1.weight"], 10),
}


def to_numpy(tensor):
    torch = import_peer("torch")
    dtype = {torch.bfloat16: BF16, torch.float32: F32, torch.float8_e4m3fn: E4M3}[tensor.dtype]
    return tensor.detach().cpu().contiguous().view(torch.uint8).numpy().view(dtype)


def write_quantized_model(directory, case):
    """Returns the parameters of the unquantized model."""
    torch, transformers = import_peer("torch"), import_peer("transformers")
    fields, is_fused, options, _ = CASES[case]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SIZES | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(directory / "bf16", max_shard_size="1MB", save_original_format=not is_fused)
    assert cli.main(["quantize", str(directory / "bf16"), str(directory / "fp8"), *options]) == 0
    return {name: to_numpy(tensor) for name, tensor in model.state_dict().items()}


def load_parameters(directory, **options):
    transformers = import_peer("transformers")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True, **options)
    assert {key: value for key, value in info.items() if value} == {}
    return model.state_dict()


def assert_fp8_parameters(parameters, originals, case):
    """Returns the reference's quantization of each FP8 parameter."""
    quantized = {
        name: reference.group_quantize(original, block="2d")
        for name, original in originals.items()
        if f"{name}_scale_inv" in parameters
    }
    assert len(quantized) == CASES[case][3]
    expected = dict(originals)
    for name, q in quantized.items():
        expected[name], expected[f"{name}_scale_inv"] = q.to_checkpoint()
    assert parameters.keys() == expected.keys()
    for name, array in expected.items():
        assert_same_bits(to_numpy(parameters[name]), array, name)
    return quantized


@pytest.mark.parametrize("case", CASES)
def test_transformers_loads_the_output_on_the_cpu(tmp_path, monkeypatch, case):
    transformers = import_peer("transformers")
    monkeypatch.setattr(
        quantize_command,
        "create_quantizer",
        lambda: lambda weight: reference.group_quantize(weight, block="2d").to_checkpoint(),
    )
    originals = write_quantized_model(tmp_path, case)
    # Without a GPU, this method would always select dequantization.
    quantizer_class = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    monkeypatch.setattr(f"{quantizer_class}.validate_environment", lambda *arguments, **options: None)
    quantized = assert_fp8_parameters(load_parameters(tmp_path / "fp8"), originals, case)

    if not {"--partial-blocks", "--fused-experts"} & set(CASES[case][2]):
        config = transformers.FineGrainedFP8Config(dequantize=True)
        parameters = load_parameters(tmp_path / "fp8", quantization_config=config)
        expected = originals | {name: reference.group_dequantize(q) for name, q in quantized.items()}
        assert parameters.keys() == expected.keys()
        for name, array in expected.items():
            assert_same_bits(to_numpy(parameters[name]), array, name)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["llama", "width 576", "qwen", "qwen fused", "mixtral split"])
def test_the_gpu_s_output_loads_as_fp8_and_reads_back_exactly(tmp_path, stream, case):
    originals = write_quantized_model(tmp_path, case)
    parameters = load_parameters(tmp_path / "fp8", device_map="cuda")
    for name, expected in assert_fp8_parameters(parameters, originals, case).items():
        q = cudrv.GroupQuantized.from_checkpoint(parameters[name], parameters[f"{name}_scale_inv"], stream=stream)
        actual = cudrv.group_dequantize(q, stream=stream).numpy(stream=stream)
        assert_same_bits(actual, reference.group_dequantize(expected), name)
        assert np.linalg.norm(actual.astype(F32) - originals[name]) < 0.04 * np.linalg.norm(originals[name].astype(F32))
