import pytest

from cudrv.ops.fp8 import scatter_plan
from cudrv.runtime.dispatch import clear_plan_cache


@pytest.fixture(params=[False, True], ids=["scattered scales", "spread scales"])
def scale_path(request, monkeypatch):
    """Runs a test twice: as planned, and with the second launch for the scales that large batches use."""
    if request.param:
        monkeypatch.setattr(scatter_plan, "SPREAD_MIN_CODES", 1)
    clear_plan_cache()
    yield
    clear_plan_cache()
