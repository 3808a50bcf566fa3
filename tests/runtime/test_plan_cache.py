"""Which options a plan is cached under, and the switch that prints plans. Needs no GPU."""

import numpy as np
import pytest

import cudrv
from cudrv.core.plan import DeviceProperties
from cudrv.runtime.plan_cache import get_bound_plan
from tests.helpers import make_dry_run


class MutableNumber:
    value = 1.0

    def __float__(self):
        return self.value


def plan_number(builder, number):
    builder.layout = type(number), float(number)
    return []


def get_layout(number):
    return get_bound_plan(plan_number, DeviceProperties(), {}, (number,)).layout


@pytest.mark.parametrize("number", [MutableNumber(), np.array(1.0)], ids=["hashable", "unhashable"])
def test_a_mutable_option_is_read_on_every_call(number):
    assert get_layout(number)[1] == 1
    if isinstance(number, np.ndarray):
        number[...] = 2
    else:
        number.value = 2.0
    assert get_layout(number)[1] == 2


def test_equal_options_of_different_types_have_different_plans():
    assert [get_layout(number)[0] for number in (8, 8.0, np.int64(8))] == [int, float, np.int64]
    assert get_layout(8) is get_layout(8)


def test_print_config_shows_each_launch(monkeypatch, capsys):
    monkeypatch.setenv("CUDRV_PRINT_CONFIG", "1")
    stream = make_dry_run()
    cudrv.repeat_kv(cudrv.empty((1, 2, 4, 64), np.float16, stream=stream), 4, stream=stream)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("cudrv: repeat_kv: repeat_kv DTYPE=")
    assert ", grid (" in line
