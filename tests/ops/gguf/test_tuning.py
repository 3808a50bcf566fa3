"""tools.tune on the projection: `fit` on synthetic timings, and `measure` on the GPU."""

import inspect
import re
import runpy
import statistics

import numpy as np
import pytest

from cudrv.core.plan import DeviceProperties
from cudrv.ops.gguf import fitted_costs
from cudrv.ops.gguf.weight_formats import FORMATS
from tools.tune.__main__ import main
from tools.tune.fit import compute_regrets, fit_constants
from tools.tune.gguf import ADAPTER
from tools.tune.measure import draw_problems
from tools.tune.timings import Measurement, read_measurements, write_measurements


def make_measurements(constants, problem_count, *, seed=0, pattern="", noise=0.0):
    """The timings of a GPU that follows the cost model with these constants."""
    rng, estimate_us = np.random.default_rng(seed), ADAPTER.make_estimator(constants)
    measurements = []
    for problem in draw_problems(ADAPTER, problem_count, seed, pattern):
        candidates = ADAPTER.list_candidates(problem, DeviceProperties())
        times_us = {label: estimate_us(candidate) * rng.lognormal(0, noise) for label, candidate in candidates.items()}
        measurements.append(Measurement(problem, DeviceProperties(), times_us))
    return measurements


@pytest.fixture
def true_constants():
    rng = np.random.default_rng(1)
    return {name: value * rng.uniform(0.6, 1.6) for name, value in ADAPTER.get_constants().items()}


@pytest.fixture
def timings_path(tmp_path, true_constants):
    path = tmp_path / "timings.csv"
    write_measurements(path, ADAPTER.problem_type, make_measurements(true_constants, 20))
    return path


def test_the_present_constants_format_as_their_module():
    assert ADAPTER.format_source(ADAPTER.get_constants()) == inspect.getsource(fitted_costs)


def test_problems_follow_the_seed_and_the_pattern():
    problems = draw_problems(ADAPTER, 20, seed=3)
    assert len(set(problems)) == 20
    assert draw_problems(ADAPTER, 5, seed=3) == problems[:5] != draw_problems(ADAPTER, 5, seed=4)
    assert {problem[:2] for problem in draw_problems(ADAPTER, 5, 3, "q8_0,fp32")} == {("q8_0", "fp32")}


def test_every_type_is_drawn_with_a_valid_shape():
    problems = draw_problems(ADAPTER, 200, seed=0)
    assert {problem.to_case().layout.quant for problem in problems} == FORMATS.keys()


def test_a_fit_to_noisy_timings_selects_well_on_other_problems(true_constants):
    pytest.importorskip("scipy")
    constants = fit_constants(ADAPTER, make_measurements(true_constants, 100, noise=0.01))
    assert statistics.median(abs(constants[name] / true_constants[name] - 1) for name in constants) < 0.02
    held_out = make_measurements(true_constants, 100, seed=1)
    old_regret, new_regret, true_regret = (
        statistics.mean(compute_regrets(ADAPTER, held_out, values))
        for values in (ADAPTER.get_constants(), constants, true_constants)
    )
    assert new_regret < true_regret + 0.002 < old_regret / 3


def test_constants_without_timings_keep_their_values(true_constants):
    pytest.importorskip("scipy")
    constants = fit_constants(ADAPTER, make_measurements(true_constants, 5, pattern="q8_0,bf16"))
    unchanged_names = {name for name, value in ADAPTER.get_constants().items() if constants[name] == value}
    assert {name for name in constants if name.startswith("exact_tiles")} <= unchanged_names < constants.keys()


def test_fit_prints_or_writes_a_module_and_reports_regret(timings_path, tmp_path, capsys):
    pytest.importorskip("scipy")
    main(["fit", "gguf", str(timings_path)])
    source, report = capsys.readouterr()
    regrets = dict(re.findall(r"(old|new) constants: mean regret ([\d.]+)%, worst [\d.]+%, over 20 problems", report))
    assert float(regrets["new"]) < float(regrets["old"])

    output_path = tmp_path / "fitted_costs.py"
    main(["fit", "gguf", str(timings_path), "--output", str(output_path)])
    assert output_path.read_text() == source != inspect.getsource(fitted_costs)
    model = runpy.run_path(str(output_path))["COST_MODEL"]
    assert list(model.default_tiles) == list(fitted_costs.COST_MODEL.default_tiles)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda lines: lines[1:], "has the columns"),
        (lambda lines: lines[:1], "has no timings"),
        (lambda lines: [lines[0], *lines[2:]], "has no timing for config 'Tile"),
        (lambda lines: [lines[0], lines[1].rpartition(",")[0] + ",nan"], "line 2 .* a positive `us`"),
    ],
)
def test_an_invalid_file_is_reported(timings_path, capsys, corrupt, message):
    pytest.importorskip("scipy")
    timings_path.write_text("\n".join(corrupt(timings_path.read_text().splitlines())))
    with pytest.raises(SystemExit, match="1"):
        main(["fit", "gguf", str(timings_path)])
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.gpu
def test_measure_times_every_config_until_the_time_limit(device, tmp_path):
    path = tmp_path / "timings.csv"
    only = r"q8_0,bf16,[34]\d{3},[34]\d{3},[2-8]$"
    main(["measure", "gguf", "--csv", str(path), "--problems", "2", "--only", only, "--time-limit", "0"])
    ((problem, properties, times_us),) = read_measurements(path, ADAPTER.problem_type)
    assert properties.sm_count == device.properties.multiprocessor_count
    assert list(times_us) == list(ADAPTER.list_candidates(problem, properties))
    assert all(1 < us < 10_000 for us in times_us.values())
    assert len(set(times_us.values())) > 1
