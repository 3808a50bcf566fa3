"""InterruptSafeContext, which needs no GPU."""

import contextlib
import sys

import pytest

from cudrv.runtime.interrupts import InterruptSafeContext


class RecordingContext(InterruptSafeContext):
    def __init__(self):
        self.outcomes = []

    def __enter__(self):
        return self

    def finish(self, succeeded):
        self.outcomes.append(succeeded)


def test_it_finishes_once_with_the_outcome_of_the_block():
    context = RecordingContext()
    with context:
        pass
    with contextlib.suppress(KeyError), context:
        raise KeyError
    with contextlib.ExitStack() as stack:
        stack.enter_context(context)
    assert context.outcomes == [True, False, True]


def test_it_finishes_after_an_interrupt_on_entry_to_exit():
    def interrupt_next_call(frame, event, argument):
        if event == "call":
            raise KeyboardInterrupt

    context = RecordingContext()
    with pytest.raises(KeyboardInterrupt) as interrupt, context:
        sys.setprofile(interrupt_next_call)
    assert interrupt.traceback
    assert context.outcomes == [False]
