"""`cudrv export`: parses ops and their arguments from the command line, and exports them."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cudrv.export.write import export_bundle
from cudrv.ops.fp8.activation import Activation
from cudrv.ops.gguf.spec import WeightLayout
from cudrv.ops.gguf.weight import QuantizedWeight
from cudrv.ops.gguf.weight_formats import FORMATS
from cudrv.ops.moe.layer_spec import MoeGradients
from cudrv.ops.registry import FAMILIES
from cudrv.runtime.creation import empty
from cudrv.runtime.dry_run import DryRun

OPS = {op.__name__: op for family in FAMILIES for op in family.ops}
SAMPLES = {name: text for family in FAMILIES for name, text in family.export_samples.items()}
# The arguments that may be given member by member, as NAME.MEMBER=VALUE.
_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "activation": Activation,
    "out": functools.partial(MoeGradients, x=None, routing_weights=None),
}
GRAMMAR = f"""ops: {", ".join(OPS)}

An op is followed by its arguments, named as in Python. Several ops make one bundle. A value is
  bfloat16:8x128    an array of that type and shape
  bfloat16:8Tx128   the same, where T is the token count and 8T a multiple of it; needs --max-token-count
  q4_k:4096x4096    a GGUF weight, which adds the step that packs it; f16, bf16 and f32 only after weight=
  @1, @2.groups     the result of the first op, a member of the second's
  @3.1              item 1, counted from 0, of a result that is a tuple
  32, true, [1,2]   JSON
  2d                any other text
step=NAME after an op names its step. activation.limit=7 sets a member of an Activation, and
out.gate_up=float32:8x512x128 one of moe_backward's out.

example: cudrv export {SAMPLES["projection"]} --out build"""


def export_ops(tokens: Sequence[str], output_directory: Path, name: str | None, **options: Any) -> None:
    """Exports the ops in `tokens` (see GRAMMAR) as one bundle, or every family's samples if `tokens` is empty.

    `name` defaults to the first op. The `options`, and the errors, are those of `export_bundle`.
    """
    if tokens:
        bundles = {tokens[0] if name is None else name: tokens}
    elif name is None:
        bundles = {sample_name: text.split() for sample_name, text in SAMPLES.items()}
    else:
        raise ValueError("--name was given without an op; the samples have their own names")
    for bundle_name, bundle_tokens in bundles.items():
        with export_bundle(output_directory, bundle_name, **options) as stream:
            call_ops(bundle_tokens, stream)
        print(f"{output_directory / bundle_name}: {', '.join(step for step, _ in stream.steps)}")


def call_ops(tokens: Sequence[str], stream: DryRun) -> None:
    """Calls the ops in `tokens` (see GRAMMAR) on `stream`."""
    results: list[Any] = []
    for op, arguments in _split_calls(tokens):
        step_name = arguments.pop("step", None)
        values = {key: _parse_argument(key, text, results, stream) for key, text in arguments.items()}
        # After the arguments, since a weight among them records a step of its own.
        if step_name is not None:
            stream.name_next_step(step_name)
        results.append(OPS[op](**_join_members(values), stream=stream))


def _join_members(values: dict[str, Any]) -> dict[str, Any]:
    """Replaces the entries NAME.MEMBER by one entry NAME."""
    joined = {
        key: value for key, value in values.items() if key.partition(".")[0] not in _CONSTRUCTORS or "." not in key
    }
    for name, constructor in _CONSTRUCTORS.items():
        members = {key.partition(".")[2]: value for key, value in values.items() if key.startswith(f"{name}.")}
        if members and name in values:
            raise ValueError(f"{name} and {name}.{next(iter(members))} were both given; give only its members")
        if members:
            joined[name] = constructor(**members)
    return joined


def _split_calls(tokens: Sequence[str]) -> list[tuple[str, dict[str, str]]]:
    calls: list[tuple[str, dict[str, str]]] = []
    for token in tokens:
        key, equals, text = token.partition("=")
        if token in OPS:
            calls.append((token, {}))
        elif equals and calls:
            calls[-1][1][key] = text
        else:
            raise ValueError(f"{token!r} is not an op, or NAME=VALUE after one; the ops are {', '.join(OPS)}")
    return calls


def _parse_argument(key: str, text: str, results: list[Any], stream: DryRun) -> Any:
    if ":" in text:
        return _parse_array(key, text, stream)
    if text.startswith("@"):
        op_number, *members = text[1:].split(".")
        try:
            return functools.reduce(_get_member, members, dict(enumerate(results, 1))[int(op_number)])
        except (AttributeError, LookupError, ValueError):
            raise ValueError(f"{text} is not the result of an earlier op, or a member of one") from None
    try:
        return json.loads(text.lower())  # accepts Python's True and False too
    except ValueError:
        return text


def _get_member(result: Any, member: str) -> Any:
    return result[int(member)] if isinstance(result, tuple) else getattr(result, member)


def _parse_array(key: str, text: str, stream: DryRun) -> Any:
    match = re.fullmatch(r"(\w+):((?:\d*T|\d+)(?:x(?:\d*T|\d+))*)", text)
    if not match:
        raise ValueError(f"{key} is {text!r}; an array is written TYPE:SHAPE, such as bfloat16:8x128")
    type_name = match[1]
    shape = tuple(_parse_length(length, stream) for length in match[2].split("x"))
    if _is_weight_type(key, type_name):
        blocks = empty(WeightLayout.from_shape(type_name, shape).file_bytes, np.uint8, stream=stream)
        return QuantizedWeight.from_blocks(blocks, type_name, shape, stream=stream)
    try:
        return empty(shape, type_name, stream=stream)
    except TypeError:
        raise TypeError(
            f"{key} has the type {type_name!r}; it must be a NumPy type such as bfloat16 or int32, "
            f"or for a weight one of {', '.join(FORMATS)}"
        ) from None


def _is_weight_type(key: str, type_name: str) -> bool:
    """GGUF's float types look like array types, and "f16" is one in NumPy, so only `weight` takes them."""
    weight_format = FORMATS.get(type_name.lower())
    return weight_format is not None and (key == "weight" or not weight_format.is_float)


def _parse_length(text: str, stream: DryRun) -> int:
    return int(text.removesuffix("T") or 1) * stream.token_count if text.endswith("T") else int(text)
