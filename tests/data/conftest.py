import pytest


def pytest_itemcollected(item):
    # Clean data must load in silence, so a test has to ask for each warning.
    item.add_marker(pytest.mark.filterwarnings("error::chainer_mgpu.errors.MgpuWarning"), False)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CHAINER_MGPU_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
