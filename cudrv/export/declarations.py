"""The names that a bundle's header declares for each step: its struct of operands, and its macros."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cudrv.core.count_expression import evaluate_counts, get_expression
from cudrv.core.plan import Plan
from cudrv.core.variable_plan import VariablePlan, list_counts, make_span_expression
from cudrv.export.c_text import format_initializer
from cudrv.export.expressions import format_expression

# The keywords and standard types of C and C++ that have the form NAME_STEP.
_RESERVED_NAME = re.compile(
    r"\w+_t|static_assert|thread_local|typeof_unqual|(const|dynamic|reinterpret|static)_cast|(and|not|or|xor)_eq"
    r"|co_(await|return|yield)"
)
_MACRO_ARGUMENT = "(int64_t)(token_count)"


def check_unique_names(name: str, steps: Mapping[str, Plan], template: str) -> None:
    """Raises ValueError if two declarations of the bundle `name`, or of header.h.in, would have the same C name."""
    owners = {f"{name}_{suffix}": "the bundle" for suffix in re.findall(r"\$\{name\}_(\w+)", template)}
    for step, plan in steps.items():
        function = f"{name}_{step}"
        if not re.fullmatch(r"\w+", step, re.ASCII) or _RESERVED_NAME.fullmatch(function):
            raise ValueError(
                f"the step {step!r} would have the C name {function}, which is invalid or reserved; rename the step"
            )
        macro_names = [macro.partition("(")[0] for macro, _ in _list_macros(name, function, plan)]
        for c_name in (function, f"{function}_operands", *macro_names):
            if c_name in owners:
                raise ValueError(
                    f"the step {step!r} and {owners[c_name]} would both declare the C name {c_name}; rename the step"
                )
            owners[c_name] = f"the step {step!r}"


def declare_step(name: str, step: str, plan: Plan) -> list[str]:
    """The lines that precede the step's function."""
    function = f"{name}_{step}"
    lines = ["typedef struct {"]
    for operand, spec in plan.variable_operands.items():
        role = "in and out" if operand in plan.accumulated else "out" if operand in plan.written else "in"
        strides = "" if spec.is_contiguous else f", strides {_describe_sizes(name, spec.strides)}"
        lines.append(
            f"  CUdeviceptr {operand}; /* {role}: {spec.dtype} {_describe_sizes(name, spec.shape)}{strides} */"
        )
    if not plan.variable_operands:
        lines.append("  CUdeviceptr unused_; /* C has no empty struct */")
    lines += [f"}} {function}_operands;", ""]
    return lines + [f"#define {macro} {value}" for macro, value in _list_macros(name, function, plan)]


def _list_macros(name: str, function: str, plan: Plan) -> Iterator[tuple[str, object]]:
    counts = list_counts(plan)
    if isinstance(plan, VariablePlan):
        yield f"{function}_MAX_TOKEN_COUNT", plan.max_token_count
    for operand, spec in plan.variable_operands.items():
        prefix = f"{function}_{operand}"
        span = make_span_expression(spec, counts)
        yield f"{prefix}_BYTES", f"{evaluate_counts(span, counts).max()}ull"
        span_code = format_expression(span, name, _MACRO_ARGUMENT)
        yield f"{prefix}_BYTES_AT(token_count)", f"((unsigned long long){span_code})"
        yield f"{prefix}_RANK", len(spec.shape)
        for suffix, sizes in ("SHAPE", spec.shape), ("STRIDES", spec.strides):
            expressions = list(map(get_expression, sizes))
            yield f"{prefix}_{suffix}", format_initializer(evaluate_counts(each, counts)[-1] for each in expressions)
            codes = (format_expression(each, name, _MACRO_ARGUMENT) for each in expressions)
            yield f"{prefix}_{suffix}_AT(token_count)", format_initializer(codes)


def _describe_sizes(name: str, sizes: Sequence[Any]) -> str:
    return "[" + ", ".join(format_expression(get_expression(size), name) for size in sizes) + "]"
