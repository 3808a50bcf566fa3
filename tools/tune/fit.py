"""Fits a cost model's constants to measured timings. Needs SciPy, and no GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tools.tune.adapter import AnyAdapter, Constants
from tools.tune.measure import format_problem
from tools.tune.timings import Measurement

# Holds a constant that the timings do not determine at its present value. A timing has weight 1.
PRIOR_WEIGHT = 0.05
# A timing that misses its estimate by more than about this fraction counts linearly, not quadratically.
OUTLIER_THRESHOLD = 0.1
SIGNIFICANT_DIGITS = 4


def fit_constants(adapter: AnyAdapter, measurements: Sequence[Measurement]) -> Constants:
    """Minimizes the logarithmic error of the estimates, starting from the present constants.

    Raises ValueError if a measurement lacks one of its problem's candidates.
    """
    from scipy.optimize import least_squares

    samples = [sample for measurement in measurements for sample in _list_samples(adapter, measurement)]
    measured_us = np.array([us for _, us in samples])
    initial_constants = adapter.get_constants()

    # The variables are log(constant / initial value), so they share one scale and every constant stays positive.
    def scale_constants(log_ratios: NDArray[np.float64]) -> Constants:
        ratios = zip(initial_constants.items(), np.exp(log_ratios).tolist(), strict=True)
        return {name: value * ratio for (name, value), ratio in ratios}

    def compute_residuals(log_ratios: NDArray[np.float64]) -> NDArray[np.float64]:
        estimate_us = adapter.make_estimator(scale_constants(log_ratios))
        estimated_us = np.array([estimate_us(candidate) for candidate, _ in samples])
        return np.concatenate([np.log(estimated_us / measured_us), PRIOR_WEIGHT * log_ratios])

    start = np.zeros(len(initial_constants))
    solution = least_squares(compute_residuals, start, loss="soft_l1", f_scale=OUTLIER_THRESHOLD)
    return {name: float(f"{value:.{SIGNIFICANT_DIGITS}g}") for name, value in scale_constants(solution.x).items()}


def compute_regrets(adapter: AnyAdapter, measurements: Sequence[Measurement], constants: Constants) -> list[float]:
    """For each problem, the fraction by which the config selected with `constants` is slower than the fastest."""
    regrets = []
    for problem, properties, times_us in measurements:
        selected_us = times_us[adapter.select_label(problem, properties, constants)]
        regrets.append(selected_us / min(times_us.values()) - 1)
    return regrets


def _list_samples(adapter: AnyAdapter, measurement: Measurement) -> list[tuple[Any, float]]:
    """Each candidate with its measured microseconds."""
    candidates = adapter.list_candidates(measurement.problem, measurement.properties)
    if missing_labels := sorted(candidates.keys() - measurement.times_us.keys()):
        problem_text = format_problem(measurement.problem)
        raise ValueError(f"problem {problem_text} has no timing for config {missing_labels[0]!r}; run `measure` again")
    return [(candidate, measurement.times_us[label]) for label, candidate in candidates.items()]
