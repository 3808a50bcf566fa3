"""transformers' block-FP8 checkpoint convention: which tensors are quantized, their names, and the config.

transformers makes every nn.Linear and every module named `experts` FP8, unless modules_to_not_convert matches it.
A checkpoint does not record module classes, so only known names are quantized, and every other matrix is listed.
"""

import dataclasses
import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudrv.core.arithmetic import ceil_div
from cudrv.core.dtypes import F32, FLOAT_TYPES
from cudrv.formats.safetensors import TensorHeader, Tensors

BLOCK_SIZE = 128
COLUMN_MULTIPLE = 16
SCALE_SUFFIX = "_scale_inv"

PROJECTION = re.compile(
    r"(.*\.)?(self_attn|linear_attn|mlp|feed_forward|block_sparse_moe)(\.shared_experts?)?\."
    r"((q|k|v|o|qkv|out|gate|up|down|gate_up|q_a|q_b|kv_b)_proj|kv_a_proj_with_mqa|in_proj_(qkvz?|z)|w[123]|fc[12])"
    r"\.weight"
)
# transformers renames Granite's input_linear and output_linear to parameters of `experts`.
EXPERTS_MEMBER = re.compile(r"(?P<parent>.*)\.(experts\.|(?<=block_sparse_moe\.)(input|output)_linear\.)(?P<member>.*)")
PER_EXPERT_MEMBER = re.compile(r"\d+\.(?P<projection>gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
FUSED_MEMBERS = ("gate_up_proj", "down_proj")
ENCODER = re.compile(r"vision|visual|audio|projector")
# Matrices that are never quantized, by module name.
MODULE_ROLES = {
    re.compile(r"(^|\.)(lm_head|embed_out)$"): "output head",
    re.compile(r"embed|(^|\.)w[tp]e$"): "embedding",
    re.compile(r"router|[._]gate$"): "router or gate",
}

# transformers ties, splits or renames some linear layers of these, so their tensor names would give a wrong list.
UNSUPPORTED_MODEL_TYPES = (
    *("axk2", "biogpt", "deepseek_v4", "hrm_text", "kimi_linear"),
    *("longcat_flash", "trocr", "zamba", "zamba2"),
)
# The model types for which transformers reads per-expert tensors, and their gate, up and down projections.
PER_EXPERT_NAMES = {
    **dict.fromkeys(("minimax", "minimax_m2", "mixtral", "phimoe"), ("w1", "w3", "w2")),
    **dict.fromkeys(
        (
            *("deepseek_v2", "deepseek_v3", "ernie4_5_moe", "glm4_moe", "olmoe"),
            *("qwen2_moe", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next"),
        ),
        ("gate_proj", "up_proj", "down_proj"),
    ),
}


@dataclasses.dataclass(frozen=True)
class SelectionOptions:
    """The options of `cudrv quantize`.

    Attributes:
        skip_patterns: Tensor names to leave unquantized, with * and ? as in a shell.
        partial_blocks: Whether to quantize matrices whose sizes are not multiples of 128.
        fused_experts: Whether 3-D expert tensors stay 3-D, and are quantized for any model type.
    """

    skip_patterns: Sequence[str] = ()
    partial_blocks: bool = False
    fused_experts: bool = False


@dataclasses.dataclass(frozen=True)
class Selection:
    """What happens to each tensor of a checkpoint.

    Attributes:
        skip_reasons: Why each unquantized tensor is so, by its name. All other tensors are quantized.
        modules_to_not_convert: The list for config.json.
        per_expert_names: The gate, up and down projections into which 3-D tensors are split, or None to keep them.
    """

    skip_reasons: Mapping[str, str]
    modules_to_not_convert: Sequence[str]
    per_expert_names: tuple[str, str, str] | None


def check_model(config: Mapping[str, Any], headers: Mapping[str, TensorHeader]) -> None:
    """Raises ValueError if the model is already quantized, or if transformers would not load the result."""
    for section in (config, config.get("text_config")):
        if isinstance(section, dict) and section.get("quantization_config"):
            raise ValueError("the model is already quantized: its config.json has a quantization_config")
    for name, header in headers.items():
        if header.dtype.name.startswith("float8") or name.endswith((SCALE_SUFFIX, ".qweight")):
            raise ValueError(f"the model is already quantized: it has the {header.dtype} tensor {name!r}")
    if config.get("is_encoder_decoder") or config.get("model_type") in UNSUPPORTED_MODEL_TYPES:
        raise ValueError(
            f"model_type is {config.get('model_type')!r}, which is not supported: "
            "the checkpoint's tensor names do not identify all of the model's linear layers"
        )


def select_tensors(
    config: Mapping[str, Any], headers: Mapping[str, TensorHeader], options: SelectionOptions
) -> Selection:
    """Decides from the names, shapes and types alone."""
    for pattern in options.skip_patterns:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in headers):
            raise ValueError(f"--skip is {pattern!r}, which matches no tensor name")
    per_expert_names = None if options.fused_experts else PER_EXPERT_NAMES.get(str(config.get("model_type")))
    modules, skip_reasons = _group_by_module(headers)

    module_reasons = {}
    for module, members in modules.items():
        reason = _find_skip_reason(module, members, options, per_expert_names is not None)
        if reason is not None:
            module_reasons[module] = reason
    # A tied head has no tensor of its own.
    module_reasons.setdefault("lm_head", "output head")
    _add_matched_modules(module_reasons, modules)

    for module, members in modules.items():
        if module in module_reasons:
            skip_reasons |= dict.fromkeys(members, module_reasons[module])
    return Selection(skip_reasons, sorted(module_reasons), per_expert_names)


def make_quantization_config(selection: Selection) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK_SIZE, BLOCK_SIZE],
        "modules_to_not_convert": list(selection.modules_to_not_convert),
    }


def count_output_bytes(selection: Selection, headers: Mapping[str, TensorHeader]) -> int:
    total_bytes = 0
    for name, header in headers.items():
        if name in selection.skip_reasons:
            total_bytes += header.nbytes
        else:
            *outer_shape, row_count, column_count = header.shape
            scale_shape = (*outer_shape, ceil_div(row_count, BLOCK_SIZE), ceil_div(column_count, BLOCK_SIZE))
            total_bytes += header.nbytes // header.dtype.itemsize + TensorHeader(scale_shape, F32).nbytes
    return total_bytes


def name_quantized_tensors(selection: Selection, name: str, codes: NDArray[Any], scales: NDArray[Any]) -> Tensors:
    """The output tensors for the input tensor `name`."""
    if codes.ndim == 2 or selection.per_expert_names is None:
        return {name: codes, name + SCALE_SUFFIX: scales}
    module, _, member = name.rpartition(".")
    projections = selection.per_expert_names[:2] if member == "gate_up_proj" else selection.per_expert_names[2:]
    tensors = {}
    for suffix, stack in (("", codes), (SCALE_SUFFIX, scales)):
        for expert_index, matrix in enumerate(stack):
            for projection, rows in zip(projections, np.split(matrix, len(projections)), strict=True):
                tensors[f"{module}.{expert_index}.{projection}.weight{suffix}"] = rows
    return tensors


def _group_by_module(headers: Mapping[str, TensorHeader]) -> tuple[dict[str, dict[str, TensorHeader]], dict[str, str]]:
    """The tensors of each module that transformers may convert, and the skip reasons of all others."""
    modules = defaultdict[str, dict[str, TensorHeader]](dict)
    skip_reasons = {}
    for name, header in headers.items():
        if match := EXPERTS_MEMBER.fullmatch(name):
            modules[f"{match['parent']}.experts"][name] = header
        elif len(header.shape) == 2 and name.endswith(".weight"):
            modules[name.removesuffix(".weight")][name] = header
        else:
            skip_reasons[name] = (
                "norm, bias or other vector" if len(header.shape) < 2 else "not a linear layer's weight"
            )
    return dict(modules), skip_reasons


def _find_skip_reason(
    module: str, members: Mapping[str, TensorHeader], options: SelectionOptions, splits_experts: bool
) -> str | None:
    for pattern in options.skip_patterns:
        if any(fnmatch.fnmatchcase(name, pattern) for name in members):
            return f"--skip {pattern}"
    if ENCODER.search(module):
        return "vision or audio module"
    if module.endswith(".experts"):
        reason = _find_experts_skip_reason(module, members, options, splits_experts)
    elif PROJECTION.fullmatch(f"{module}.weight"):
        reason = None
    else:
        roles = (role for pattern, role in MODULE_ROLES.items() if pattern.search(module))
        reason = next(roles, "not a known attention or MLP projection")
    matrix_reasons = (_find_matrix_skip_reason(header, options) for header in members.values())
    return reason or next(filter(None, matrix_reasons), None)


def _find_matrix_skip_reason(header: TensorHeader, options: SelectionOptions) -> str | None:
    if header.dtype not in FLOAT_TYPES:
        return f"type {header.dtype} is not bfloat16, float16 or float32"
    if header.nbytes == 0:
        return "empty"
    if header.shape[-1] % COLUMN_MULTIPLE:
        return f"the column count is not a multiple of {COLUMN_MULTIPLE}"
    # When transformers dequantizes, it takes size / scale count as the block size.
    if any(size % BLOCK_SIZE for size in header.shape[-2:]) and not options.partial_blocks:
        return f"a size is not a multiple of {BLOCK_SIZE}, which transformers cannot dequantize (see --partial-blocks)"
    return None


def _find_experts_skip_reason(
    module: str, members: Mapping[str, TensorHeader], options: SelectionOptions, splits_experts: bool
) -> str | None:
    shapes = {name.removeprefix(f"{module}."): header.shape for name, header in members.items()}
    matches = [(PER_EXPERT_MEMBER.fullmatch(member), shape) for member, shape in shapes.items()]
    if all(match and len(shape) == 2 for match, shape in matches):
        gate_sizes = [shape[0] for match, shape in matches if match and match["projection"] in ("gate_proj", "w1")]
        has_shared_block = any(size % BLOCK_SIZE for size in gate_sizes)
    elif _is_fused_pair(shapes):
        if not (splits_experts or options.fused_experts):
            return "3-D experts, whose scales transformers ignores when it dequantizes (see --fused-experts)"
        intermediate_size = shapes["down_proj"][2]
        # transformers allocates at least two rows of scales for gate_up_proj.
        has_shared_block = (
            intermediate_size % BLOCK_SIZE != 0 if splits_experts else 2 * intermediate_size <= BLOCK_SIZE
        )
    else:
        return "experts with biases, transposed matrices or unknown names"
    return "gate and up rows would share a block, which transformers cannot load" if has_shared_block else None


def _is_fused_pair(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Whether they are gate_up_proj [experts, 2I, H] and down_proj [experts, H, I]. Some models transpose both."""
    if shapes.keys() != set(FUSED_MEMBERS) or len(shapes["down_proj"]) != 3:
        return False
    expert_count, hidden_size, intermediate_size = shapes["down_proj"]
    return shapes["gate_up_proj"] == (expert_count, 2 * intermediate_size, hidden_size)


def _add_matched_modules(module_reasons: dict[str, str], modules: Collection[str]) -> None:
    """transformers matches an entry as a prefix or a suffix, so listing mlp.gate also excludes mlp.gate_proj."""
    entries = list(module_reasons)
    candidates = [module for module in modules if module not in module_reasons]
    for entry in entries:
        for module in candidates:
            if module not in module_reasons and (module.startswith(entry) or module.endswith(entry)):
                module_reasons[module] = "its name starts or ends with that of an unquantized module"
                entries.append(module)
