import os
import warnings

import pytest

from chainer_mgpu import MgpuWarning


@pytest.fixture(autouse=True)
def no_unexpected_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", MgpuWarning)
        warnings.filterwarnings("ignore", ".*cuDNN.*", MgpuWarning)
        yield


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Hundreds of tiny files are saved, and no test here cuts the power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
