from pathlib import Path

import chainer
import numpy as np
import pytest

from chainer_mgpu import InputError, experiment
from chainer_mgpu._results import outputs
from chainer_mgpu._runtime import files
from chainer_mgpu._runtime.files import replacing

NEEDS = ["size", "label_names"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_read_the_same_after_notepad_saved_them(tmp_path, encoding):
    text = '{"size": 64,\r\n "label_names": ["犬", "猫"]}\r\n'
    (tmp_path / "settings.json").write_bytes(text.encode(encoding))
    assert experiment.read_settings(tmp_path, NEEDS) == {"size": 64, "label_names": ["犬", "猫"]}


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"size": "64", "label_names": ["a"]}', '{"size": 64, "label_names": ["a", "a"]}'],
)
def test_unusable_settings_are_refused_by_name(tmp_path, text):
    (tmp_path / "settings.json").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=r"settings\.json"):
        experiment.read_settings(tmp_path, NEEDS)


def test_settings_that_are_held_are_waited_for_and_never_taken_as_missing(tmp_path, monkeypatch):
    (tmp_path / "settings.json").write_text('{"size": 64}', encoding="utf-8")
    read, refusals = Path.read_bytes, [PermissionError(13, "In use") for _ in range(2)]

    def read_when_free(path):
        if refusals:
            raise refusals.pop()
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", read_when_free)
    with monkeypatch.context() as impatient:
        impatient.setattr(files, "RETRY_SECONDS", 0)
        with pytest.raises(InputError, match="Close the program that holds it"):
            outputs.settings_if_any(tmp_path)
    assert outputs.settings_if_any(tmp_path) == {"size": 64}


def test_a_float16_model_is_saved_as_a_stock_float32_file(tmp_path):
    with chainer.using_config("dtype", chainer.mixed16):
        half = chainer.links.Linear(3, 2)
    experiment.save_model(tmp_path / "model.npz", half)
    lazy = chainer.links.Linear(None, 2)
    chainer.serializers.load_npz(tmp_path / "model.npz", lazy)
    np.testing.assert_array_equal(lazy.W.array, half.W.array)
    with np.load(tmp_path / "model.npz") as saved:
        assert saved["W"].dtype == np.float32


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "log").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "log") as file:
        file.write(b"ha")
        raise KeyboardInterrupt
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"log": b"old"}
