"""A stand-in for a stream, on which ops are checked and planned but not run. It needs no GPU."""

import reprlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from cudrv.core.arithmetic import round_up
from cudrv.core.array_spec import VECTOR_BYTES, ArraySpec
from cudrv.core.count_expression import get_maximum
from cudrv.core.plan import DeviceProperties, Plan, substitute_variables
from cudrv.core.symbolic import list_symbols
from cudrv.core.token_range import TokenRange, find_token_range, holds_at_all_counts
from cudrv.core.validation import check_identifier
from cudrv.core.variable_plan import combine_plans, list_size_classes
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.overlap import check_no_overlap
from cudrv.runtime.signature import ArraySignature

PLACEHOLDER_ALIGNMENT = 512

type Signatures = dict[str, ArraySignature]


class DryRun:
    """`steps` holds a unique name and the plan of each op called on it. Its arrays have addresses but no memory.

    Their signatures are not interned, since hashing a Symbol would specialize it.
    """

    def __init__(self, properties: DeviceProperties, max_token_count: int | None = None) -> None:
        self.properties = properties
        self.steps: list[tuple[str, Plan]] = []
        self.next_step_name: str | None = None
        self._token_range = None if max_token_count is None else TokenRange(max_token_count)
        self._step_names: set[str] = set()
        self._call_counts = Counter[str]()
        self._next_address = PLACEHOLDER_ALIGNMENT

    def __cuda_stream__(self) -> tuple[int, int]:
        raise TypeError(
            "stream belongs to an export, which runs nothing and holds no data; only ops and `empty` take it"
        )

    @property
    def token_count(self) -> int:
        """Stands for the count that a step is given at run time. Use it in integer arithmetic, shapes and slices.

        Raises:
            ValueError: The export has no `max_token_count`.
        """
        if self._token_range is None:
            raise ValueError("token_count was used, but the export has no max_token_count")
        return cast(int, self._token_range.token_count)

    def name_next_step(self, name: str) -> None:
        """Names the next step that is recorded, which would otherwise be named after its op.

        Args:
            name: A C identifier of up to 63 characters that starts with a letter.

        Raises:
            ValueError: `name` is invalid, or is that of an earlier step.
        """
        check_identifier("the step name", name)
        if name in self._step_names:
            raise ValueError(f"the step name is {name!r}, which an earlier step has; step names must be unique")
        self.next_step_name = name

    def make_placeholder(self, spec: ArraySpec) -> DeviceArray:
        spec = self._simplify_sizes(spec)
        nbytes = spec.nbytes if self._token_range is None else get_maximum(spec.nbytes, self._token_range.counts)
        address = self._next_address
        self._next_address += round_up(nbytes, PLACEHOLDER_ALIGNMENT)
        return DeviceArray(address, ArraySignature(spec, False), None, self)

    def make_view(self, address: int, spec: ArraySpec) -> DeviceArray:
        """Sets the spec's `aligned`."""
        address, spec = self._simplify_sizes((address, spec))
        is_aligned = holds_at_all_counts(lambda each: each % VECTOR_BYTES == 0, address)
        return DeviceArray(address, ArraySignature(spec._replace(aligned=is_aligned), False), None, self)

    def get_operand_signature(self, name: str, value: Any) -> ArraySignature:
        if type(value) is not DeviceArray or value.owner is not self:
            raise TypeError(
                f"{name} is {reprlib.repr(value)}; it must be an array of this export: from `empty` or an op on its "
                "stream, or on the command line such as int32:8x128"
            )
        return value.signature

    def make_plan(
        self, build_plan: Callable[[Signatures, Sequence[Any]], Plan], given: Signatures, options: Sequence[Any]
    ) -> Plan:
        """A VariablePlan if an operand or an option depends on the token count."""
        specs = {name: signature.spec for name, signature in given.items()}
        if self._token_range is None or find_token_range((specs, options)) is None:
            return build_plan(given, options)
        classes = self._token_range.trace_classes(
            lambda traced: build_plan(_make_signatures(traced[0]), traced[1]), (specs, options)
        )
        return combine_plans(list(classes), specs, self._token_range)

    def record_step(self, op: str, plan: Plan, arrays: Mapping[str, Any]) -> None:
        self._check_overlap(plan, [arrays[name].ptr for name in plan.operands])
        name = self.next_step_name
        while name is None or name in self._step_names:
            self._call_counts[op] += 1
            name = op if self._call_counts[op] == 1 else f"{op}_{self._call_counts[op]}"
        self.next_step_name = None
        self._step_names.add(name)
        self.steps.append((name, plan))

    def _check_overlap(self, plan: Plan, addresses: list[int]) -> None:
        """The exact test needs plain integers, so it is made at both ends of each size class."""
        if self._token_range is None:
            check_no_overlap(_make_signatures(plan.operands), addresses, plan.written)
            return
        class_ends = [int(each.counts[index]) for each in list_size_classes(plan) for index in (0, -1)]
        for token_count in {*class_ends, self._token_range.token_count.value}:
            specs, plain_addresses = substitute_variables((plan.operands, addresses), [token_count])
            check_no_overlap(_make_signatures(specs), plain_addresses, plan.written)

    def _simplify_sizes[Value](self, value: Value) -> Value:
        if any(symbol.trace is not self._token_range for symbol in list_symbols(value)):
            raise ValueError("a size depends on the token_count of another export; use that of this stream")
        return value if self._token_range is None else self._token_range.import_sizes(value)


def _make_signatures(specs: Mapping[str, ArraySpec]) -> Signatures:
    return {name: ArraySignature(spec, False) for name, spec in specs.items()}
