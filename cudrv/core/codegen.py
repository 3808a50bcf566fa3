"""Compiles a trace to a Python function, which checks its guards and evaluates its results for new variables."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cudrv.core.symbolic import OPERATORS, VARIABLE, Expression, Guard, Symbol, get_field_values, list_symbols

# Returns (None, results), or ((index, outcome) of the first guard that failed, None).
type CompiledTrace = Callable[[Sequence[int]], tuple[tuple[int, int] | None, Any]]


class DeferredCall(NamedTuple):
    """Among a trace's results, it stands for `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


def defer_call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function now, or at each evaluation if its arguments hold Symbols."""
    return DeferredCall(function, arguments) if list_symbols(arguments) else function(*arguments)


def compile_trace(guards: Sequence[Guard], results: Any) -> CompiledTrace:
    """`results` is nested tuples, lists, dictionaries and dataclasses, with Symbols among the leaves."""
    writer = _FunctionWriter()
    for guard in guards:
        writer.write_guard(guard)
    returned = writer.write_value(results)
    source = "\n    ".join(["def evaluate_trace(variables):", *writer.lines, f"return None, {returned}"])
    # The source holds only integers, operators and generated names. Any other value is passed by reference.
    exec(source, writer.constants)
    function: CompiledTrace = writer.constants.pop("evaluate_trace")
    return function


def make_instance[Instance](instance_type: type[Instance], fields: dict[str, Any]) -> Instance:
    """A frozen dataclass from valid fields. Its constructor would make a call for each."""
    instance = object.__new__(instance_type)
    object.__setattr__(instance, "__dict__", fields)
    return instance


class _FunctionWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"__name__": __name__}
        self._names_by_code: dict[str, str] = {}
        self._names_by_id: dict[int, str] = {}
        self._guarded_names: set[str] = set()

    def write_guard(self, guard: Guard) -> None:
        name = self._write_expression(guard.expression)
        if name not in self._guarded_names:
            self.lines.append(f"if {name} != {guard.outcome}: return ({len(self._guarded_names)}, {name}), None")
            self._guarded_names.add(name)

    def write_value(self, value: Any) -> str:
        if type(value) is Symbol:
            return self._write_expression(value.expression)
        if not list_symbols(value):
            return self._add_constant(value)
        if type(value) is dict:
            entries = [f"{self._add_constant(key)}: {self.write_value(item)}" for key, item in value.items()]
            return "{" + ", ".join(entries) + "}"
        if type(value) is DeferredCall:
            return f"{self._add_constant(value.function)}({self._write_items(value.arguments)})"
        if dataclasses.is_dataclass(value):
            fields = self.write_value(dict(zip(value.__dataclass_fields__, get_field_values(value), strict=True)))
            return f"{self._add_constant(make_instance)}({self._add_constant(type(value))}, {fields})"
        items = self._write_items(value)
        if type(value) in (tuple, list):
            return f"({items})" if type(value) is tuple else f"[{items}]"
        # A named tuple's own constructor is a Python function.
        return f"{self._add_constant(tuple.__new__)}({self._add_constant(type(value))}, ({items}))"

    def _write_items(self, items: Sequence[Any]) -> str:
        return "".join(f"{self.write_value(item)}, " for item in items)

    def _write_expression(self, expression: Expression) -> str:
        """Returns a name or a literal. Equal subexpressions are computed once."""
        if isinstance(expression, int):
            return f"({expression})"
        if id(expression) not in self._names_by_id:
            name, *operands = expression
            if name == VARIABLE:
                code = f"variables[{operands[0]}]"
            else:
                code = OPERATORS[name].python_format.format(*map(self._write_expression, operands))
            if code not in self._names_by_code:
                self._names_by_code[code] = f"v{len(self._names_by_code)}"
                self.lines.append(f"{self._names_by_code[code]} = {code}")
            self._names_by_id[id(expression)] = self._names_by_code[code]
        return self._names_by_id[id(expression)]

    def _add_constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name
