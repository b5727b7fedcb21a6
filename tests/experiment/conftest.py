import os
from unittest import mock

import pytest

from chainer_mgpu._runtime.files import replacing
from chainer_mgpu.experiment.extensions import log
from tests.classification.pictures import write_red_and_blue


@pytest.fixture
def pictures(tmp_path):
    """Twelve pictures to train on and twelve to validate, which a test may change."""
    return write_red_and_blue(tmp_path / "写真 & co")


@pytest.fixture
def quick(monkeypatch):
    """Drawing and flushing take longer than a tiny run, and other tests cover them."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)

    def plot(path, rows, keys):
        with replacing(path) as file:
            file.write(b"plot")

    with mock.patch.object(log, "_plot", side_effect=plot) as drawn:
        yield drawn
