"""What a family provides to be tuned: tools/tune/<family name>.py defines `ADAPTER`, an instance of `Adapter`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from cuda.core import Stream

from cudrv.core.plan import DeviceProperties, Variant

type Constants = Mapping[str, float]
type Calls = Sequence[Callable[[], object]]


class Adapter[Problem, Candidate](Protocol):
    """A `Problem` is a NamedTuple of integers and strings, which become CSV columns.

    A `Candidate` is a kernel config for one problem, with whatever the cost model needs to estimate its duration.
    The adapter calls the family's own cost model and heuristics, and repeats neither.
    """

    @property
    def problem_type(self) -> Any:
        """The class of `Problem`."""

    def draw_problem(self, rng: np.random.Generator) -> Problem:
        """Draws one problem from the range that the model should cover."""

    def list_candidates(self, problem: Problem, properties: DeviceProperties) -> dict[str, Candidate]:
        """Every config that the heuristics may select, by a label that is unique within the problem."""

    def get_variant(self, problem: Problem, candidate: Candidate) -> Variant:
        """The kernel variant that `candidate` launches."""

    def prepare_calls(self, problem: Problem, stream: Stream) -> Callable[[Candidate], Calls]:
        """Allocates operands, and returns a function that gives a candidate's calls for `cudrv.timing.time_us`."""

    def get_constants(self) -> Constants:
        """The cost model's present constants. All are positive."""

    def make_estimator(self, constants: Constants) -> Callable[[Candidate], float]:
        """The cost model with these constants, in microseconds."""

    def select_label(self, problem: Problem, properties: DeviceProperties, constants: Constants) -> str:
        """The label of the config that the heuristics select with these constants."""

    def format_source(self, constants: Constants) -> str:
        """The text of the family's module of constants, with these values."""


type AnyAdapter = Adapter[Any, Any]
