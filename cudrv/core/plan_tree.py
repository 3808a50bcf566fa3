"""Plans once per size class. The classes of one op and type form a tree, which branches where their guards differ."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from cudrv.core.codegen import compile_trace
from cudrv.core.plan import Plan
from cudrv.core.symbolic import Trace, get_field_values

MAX_SIZE_CLASSES = 512


_LEAF_TYPES = frozenset({bool, str, float, type(None)})

# Takes the sizes, some of them Symbols, and gives the plan and the values of it that each call needs.
type SizePlanner = Callable[[Sequence[Any]], tuple[Plan, Any]]


class _SizeClass:
    """`branches` has the classes that differ from this one first at a given guard and outcome."""

    def __init__(self, plan: Plan, values: Any, trace: Trace) -> None:
        self.plan = plan
        self.branches: dict[tuple[int, int], _SizeClass] = {}
        self.evaluate = compile_trace(trace.guards, values) if trace.has_variables else lambda _: (None, values)


class PlanTree:
    """A size becomes a variable once it has differed from that of the first call, so no op has to declare its own."""

    def __init__(self, first_sizes: Sequence[int], is_constant: Sequence[bool] | None = None) -> None:
        self._first_sizes = first_sizes
        self._is_constant = is_constant or [True] * len(first_sizes)
        constant_indices: list[Any] = [index for index, is_constant in enumerate(self._is_constant) if is_constant]
        self._get_constant_sizes = operator.itemgetter(*constant_indices or [slice(0)])
        self._constant_sizes = self._get_constant_sizes(first_sizes)
        self._root: dict[Any, _SizeClass] = {}
        self.class_count = 0

    def covers(self, sizes: Sequence[int]) -> bool:
        return self.class_count < MAX_SIZE_CLASSES and self._get_constant_sizes(sizes) == self._constant_sizes

    def widen(self, sizes: Sequence[int]) -> "PlanTree":
        """An empty tree that covers these sizes too."""
        comparisons = zip(self._is_constant, self._first_sizes, sizes, strict=True)
        return PlanTree(self._first_sizes, [is_constant and first == size for is_constant, first, size in comparisons])

    def get_plan(self, sizes: Sequence[int], planner: SizePlanner) -> tuple[Plan, Any]:
        """The plan of the class that holds `sizes`, with Symbols in it, and its values at those sizes."""
        branches = self._root
        failed_guard = None
        while True:
            size_class = branches.get(failed_guard)
            if size_class is None:
                size_class = branches[failed_guard] = self._trace_class(sizes, planner)
            failed_guard, values = size_class.evaluate(sizes)
            if failed_guard is None:
                return size_class.plan, values
            branches = size_class.branches

    def _trace_class(self, sizes: Sequence[int], planner: SizePlanner) -> _SizeClass:
        trace = Trace()
        traced_sizes = [
            size if is_constant else trace.make_variable(index, size)
            for index, (size, is_constant) in enumerate(zip(sizes, self._is_constant, strict=True))
        ]
        size_class = _SizeClass(*planner(traced_sizes), trace)
        self.class_count += 1
        return size_class


def extract_integers(option: Any, integers: list[int]) -> object:
    """Appends the option's integers in the order of `map_leaves`, and returns all else about it."""
    option_type = type(option)
    if option_type is int:
        integers.append(option)
        return int
    if isinstance(option, tuple):
        items: Sequence[Any] = option
    elif hasattr(option, "__dataclass_fields__") and not isinstance(option, type):
        items = get_field_values(option)
    else:
        return option
    structure: list[object] = [option_type]
    for item in items:
        if type(item) is int:
            integers.append(item)
            structure.append(int)
        else:
            structure.append(item if type(item) in _LEAF_TYPES else extract_integers(item, integers))
    return tuple(structure)
