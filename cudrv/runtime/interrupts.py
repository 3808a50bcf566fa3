"""Cleanup that runs wherever a KeyboardInterrupt arrives.

Python can raise one on entry to `__exit__`, before any `try` in it. The `with` statement drops its reference to the
`__exit__` callable in every case, so a weak reference to that callable detects a cleanup that did not finish.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any


class _GuardedExit:
    def __get__(self, instance: "InterruptSafeContext | None", owner: type) -> Callable[..., None]:
        if instance is None:
            return _exit_context
        # Not a bound method, which the interpreter releases before the call and not after it.
        exit_function = functools.partial(_exit_context, instance)
        instance.exit_guard = weakref.ref(exit_function, instance.abort)
        return exit_function


class InterruptSafeContext:
    """A subclass defines `__enter__` and `finish`."""

    __slots__ = ("exit_guard",)

    exit_guard: object
    __exit__ = _GuardedExit()

    def finish(self, succeeded: bool) -> None:
        """Cleans up. It may be called again, and also after an `__enter__` that raised."""
        raise NotImplementedError

    def abort(self, _reference: object) -> None:
        self.exit_guard = None
        self.finish(False)


def append_result(results: list[Any], function: Callable[..., Any], *arguments: Any) -> None:
    """Python checks for signals between a native call and the assignment of its result. Here no bytecode is between."""
    results.extend(itertools.starmap(function, [arguments]))


def _exit_context(instance: InterruptSafeContext, exception_type: Any, *_details: Any) -> None:
    instance.finish(exception_type is None)
    instance.exit_guard = None
