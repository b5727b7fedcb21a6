import pytest

from chainer_mgpu import classification, detection


@pytest.fixture(scope="session")
def boxes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "boxes"
    detection.write_shapes(folder, 16, 6)
    return folder


@pytest.fixture(scope="session")
def classes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "classes"
    classification.write_shapes(folder, 6, 2)
    return folder


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
