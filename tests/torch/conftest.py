import pytest

from tests.helpers import import_peer


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request, monkeypatch):
    """On "cpu" the references stand in for the kernels."""
    import_peer("torch")
    if request.param == "cpu":
        from tests.torch.emulation import install_emulation

        install_emulation(monkeypatch)
    return request.param
