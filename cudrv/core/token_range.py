"""An export's token count: a Symbol that stands for every count from 0 to a maximum."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cudrv.core.count_expression import TOKEN_COUNT, Counts, evaluate_counts, simplify_expression
from cudrv.core.plan import substitute_variables
from cudrv.core.symbolic import Expression, Symbol, Trace, list_symbols, map_leaves

# Guards are evaluated at every count, so this bounds the time and memory of an export.
MAX_TOKEN_COUNT = 1 << 20
MAX_TRACED_CLASSES = 1024


class SizeClass[Value](NamedTuple):
    """The counts that share one value. They are those that meet all `conditions` and are in no earlier class.

    `is_prefix` means that every count of a later class is larger.
    """

    counts: Counts
    conditions: tuple[Expression, ...]
    value: Value
    is_prefix: bool = False


class TokenRange(Trace):
    """A trace that cannot branch: it allows only the guards that have one outcome at all counts."""

    def __init__(self, max_token_count: int) -> None:
        super().__init__()
        self.counts: Counts = np.arange(max_token_count + 1)
        self.token_count = self.make_variable(0, max_token_count)

    def specialize(self, expression: Expression, value: int) -> int:
        other_counts = self.counts[evaluate_counts(expression, self.counts) != value]
        if other_counts.size:
            raise ValueError(
                "a size that depends on token_count was compared or used as a plain integer, and the result differs "
                f"between token_count {other_counts[-1]} and {self.counts[-1]}; outside an op, it may be used only "
                "in integer arithmetic, shapes and slices"
            )
        return value

    def import_sizes[Value](self, value: Value) -> Value:
        """`value` with each Symbol simplified, and moved to this trace."""

        def import_size(symbol: Symbol) -> Any:
            return make_size(simplify_expression(symbol.expression, self.counts), self.counts, self)

        imported: Value = map_leaves(value, Symbol, import_size)
        return imported

    def trace_classes[Value](self, function: Callable[[Any], Value], argument: Any) -> Iterator[SizeClass[Value]]:
        """Calls `function` once per size class, on `argument` with Symbols on which it may branch."""
        remaining = self.counts
        for _ in range(MAX_TRACED_CLASSES):
            trace = Trace()
            first_count = int(remaining[0])
            try:
                value = function(substitute_variables(argument, [trace.make_variable(0, first_count)]))
            except (ArithmeticError, TypeError, ValueError) as error:
                error_type = TypeError if isinstance(error, TypeError) else ValueError
                raise error_type(f"at token_count {first_count}: {error}") from error
            counts, conditions = _select_counts(trace, remaining)
            if counts.size == remaining.size:
                yield SizeClass(counts, (), value, is_prefix=True)
                return
            if counts[-1] < remaining[counts.size]:
                yield SizeClass(counts, (("less", TOKEN_COUNT, int(counts[-1]) + 1),), value, is_prefix=True)
            else:
                yield SizeClass(counts, conditions, value)
            remaining = np.setdiff1d(remaining, counts, assume_unique=True)
        raise ValueError(
            f"the token counts below {remaining[0]} already need {MAX_TRACED_CLASSES} different plans, which is the "
            "limit; give this length a fixed size, or lower max_token_count"
        )


def make_size(expression: Expression, counts: Counts, trace: Trace) -> Any:
    """An integer, or a Symbol with the value at the last of `counts`."""
    if isinstance(expression, int):
        return expression
    return Symbol(expression, int(evaluate_counts(expression, counts)[-1]), trace)


def find_token_range(value: Any) -> TokenRange | None:
    """That of the Symbols in `value`, if it has any of an export."""
    return next((symbol.trace for symbol in list_symbols(value) if isinstance(symbol.trace, TokenRange)), None)


def holds_at_all_counts(predicate: Callable[[Any], bool], argument: Any) -> bool:
    token_range = find_token_range(argument)
    if token_range is None:
        return predicate(argument)
    return all(size_class.value for size_class in token_range.trace_classes(predicate, argument))


def _select_counts(trace: Trace, counts: Counts) -> tuple[Counts, tuple[Expression, ...]]:
    """The counts that pass the guards, and the guards that exclude any. A guard may rely on those before it."""
    conditions = []
    for expression, outcome in dict.fromkeys(trace.guards):
        passes = evaluate_counts(expression, counts) == outcome
        if not passes.all():
            conditions.append(simplify_expression(("equal", expression, outcome), counts))
            counts = counts[passes]
    return counts, tuple(conditions)
