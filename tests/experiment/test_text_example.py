import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.experiment.scripts import call_script, read_json


def train(out, *flags, devices="cpu,cpu"):
    where = ["--out", out, "--devices", devices, "--workers", "thread,0"]
    return call_script("text/train.py", *where, "--units", 8, *flags)


def write_records(path, records):
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    path.write_text("".join(lines), encoding="utf-8")
    return path


@pytest.mark.parametrize("devices", ["cpu,cpu", pytest.param("1,0", marks=pytest.mark.gpu(2))])
def test_ragged_batches_and_a_short_last_one_give_one_devices_values(tmp_path, devices):
    texts = ["最高", "", "so bad", "good", "ひどい映画", "a", "fine!"]
    records = [{"text": text, "label": i % 2} for i, text in enumerate(texts)]
    data = write_records(tmp_path / "口コミ.jsonl", records)
    flags = ["--data", data, "--val-data", data, "--batchsize", 3, "--iteration", 3]
    assert train(tmp_path / "one", *flags, devices="cpu") == 0
    assert train(tmp_path / "two", *flags, devices=devices) == 0
    (one,), (two,) = (read_json(tmp_path / name / "log") for name in ("one", "two"))
    for key in ("main/loss", "validation/main/loss"):
        assert two[key] == pytest.approx(one[key], rel=1e-4)
    right = two["validation/main/accuracy"] * 7
    assert right == pytest.approx(round(right), abs=1e-4)


def test_it_runs_with_no_data(tmp_path):
    assert train(tmp_path, "--iteration", 2) == 0
    assert read_json(tmp_path / "settings.json")["label_names"] == ["negative", "positive"]


@pytest.mark.parametrize("record", [{"text": "no label"}, {"text": None, "label": 1}, ["list"]])
def test_a_bad_record_is_refused_by_number_before_training(tmp_path, capsys, record):
    data = write_records(tmp_path / "a.jsonl", [{"text": "a", "label": 0}, record])
    assert train(tmp_path / "out", "--data", data) == 2
    assert "a.jsonl, record 2" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_labels_that_look_alike_are_merged_or_pointed_out(tmp_path, capsys):
    labels = ["pos", "ｐｏｓ ", "Pos.", 0, 0.0, "0"]
    data = write_records(tmp_path / "a.jsonl", [{"text": "a", "label": label} for label in labels])
    assert train(tmp_path / "out", "--data", data, "--iteration", 1, "--batchsize", 2) == 0
    assert read_json(tmp_path / "out/settings.json")["label_names"] == ["0", "Pos.", "pos"]
    assert 'both "Pos." and "pos"' in capsys.readouterr().err


@pytest.mark.parametrize("first", ["current", "released"])
@pytest.mark.parametrize("second", ["current", "released"])
def test_records_keep_their_split_when_the_file_grows(tmp_path, first, second):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/0.2.0/examples.tar.xz", tmp_path)
    scripts = {"current": "text/train.py", "released": tmp_path / "examples/text/train.py"}

    def run(version, numbers, iteration):
        records = [{"text": f"note {i}", "label": i % 2} for i in numbers]
        flags = ["--data", write_records(tmp_path / "a.jsonl", records), "--iteration", iteration]
        flags += ["--out", tmp_path / "out", "-d", "cpu", "--workers", "thread,0", "--units", 2]
        sys.modules.pop("reviews", None)  # each version has its own
        assert call_script(scripts[version], *flags, "--batchsize", 2) == 0
        sys.modules.pop("reviews")
        listed = read_json(tmp_path / "out/examples.json")
        return [{label for _, label, _ in listed[split]} for split in ("train", "val")]

    before, after = run(first, range(60), 1), run(second, range(90)[::-1], 2)
    assert before[0] < after[0] and before[1] <= after[1]
    assert len(before[1]) > 1 and len(after[0]) + len(after[1]) == 90
