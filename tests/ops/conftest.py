import pytest

from cudrv.core.plan import DeviceProperties
from cudrv.runtime.dispatch import clear_plan_cache
from tests.helpers import override_properties


@pytest.fixture
def set_properties(monkeypatch, stream):
    clear_plan_cache()
    yield lambda *fields: override_properties(monkeypatch, stream, DeviceProperties(*fields))
    clear_plan_cache()
