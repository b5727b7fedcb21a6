"""A split stays put, and a score never comes from a picture that was trained on."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from chainer_mgpu.datasets import ClassificationDataset
from tests.experiment.events import train_to, validating
from tests.experiment.scripts import assert_same_model, call_script, read_json

pytestmark = pytest.mark.usefixtures("quick")


def write_noise(root, numbers, seed=0):
    for number in numbers:
        path = root / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng([seed, number]).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(path)
    return root


def rename_all(root):
    for number, path in enumerate(sorted(root.rglob("*.png"), reverse=True)):
        path.rename(path.with_name(f"IMG_{number:03}.png"))


def sides(out, data):
    """The bytes of the pictures that a run lists in train and in val."""
    listed = read_json(out / "examples.json")
    return [[(data / row[0]).read_bytes() for row in listed[side]] for side in ("train", "val")]


def by_name(root):
    """The validation pictures by the rule of 0.2.0."""
    names = {f"{path.parent.name}/{path.stem}": path for path in root.glob("*/*.png")}
    draw = {name: hashlib.sha256(name.casefold().encode()).digest()[:8] for name in names}
    return {names[name] for name in names if int.from_bytes(draw[name], "big") < 0.2 * 2**64}


def evaluate(out, *flags):
    assert (
        call_script("classifier/eval.py", out, "-d", "cpu", "--workers", 0, "-o", out / "e", *flags)
        == 0
    )
    metrics = read_json(out / "e/metrics.json")
    return sum(row["examples"] for row in metrics["classes"].values()), metrics.get("caution")


@pytest.fixture
def data(tmp_path):
    return write_noise(tmp_path / "data", range(40))


def test_copies_join_their_original_and_move_nothing(data):
    def val():
        dataset = ClassificationDataset(data, "val")
        return {Path(dataset.path(i)) for i in range(len(dataset))}

    expected = by_name(data)
    assert val() == expected
    for path in list(data.rglob("*.png")):
        for copy in (f"a/0 {path.name}", f"b/{path.stem} (1).png"):
            shutil.copy(path, data / copy)
            expected |= {data / copy} if path in expected else set()
    assert val() == expected


def test_a_run_on_renamed_and_moved_data_is_the_same_run(data, tmp_path, capsys):
    out, straight = tmp_path / "out", tmp_path / "straight"
    assert (train_to(6, data, straight), train_to(3, data, out)) == (0, 0)
    before = sides(out, data)
    rename_all(data)
    data = data.rename(tmp_path / "moved")
    assert evaluate(out, "--data", data) == (len(before[1]), None)
    assert train_to(6, data, out) == 0
    assert sides(out, data) == before
    assert_same_model(out, straight)
    assert not list(out.glob("earlier_*"))

    write_noise(data, range(40, 80))
    assert train_to(7, data, out) == 0
    grown = sides(out, data)
    assert all(set(old) < set(new) for old, new in zip(before, grown, strict=True))


def test_fine_tuning_keeps_the_sides_of_the_run_it_starts_from(data, tmp_path):
    assert train_to(1, data, tmp_path / "first") == 0
    before = sides(tmp_path / "first", data)
    rename_all(data)
    assert train_to(1, data, tmp_path / "second", "--pretrained", tmp_path / "first") == 0
    assert list(map(set, sides(tmp_path / "second", data))) == list(map(set, before))


def test_a_run_of_the_last_release_keeps_its_split_and_its_best_score(data, tmp_path):
    for path in list(data.rglob("*.png")):
        shutil.copy(path, path.with_name(f"x{path.name}"))
    val, out = by_name(data), tmp_path / "out"
    lists = {"train": [], "val": []}
    for path in sorted(data.rglob("*.png")):
        row = [path.relative_to(data).as_posix(), path.parent.name]
        lists["val" if path in val else "train"].append(row)
    assert train_to(1, data, out) == 0
    (out / "examples.json").write_text(json.dumps(lists))
    trained = {path.read_bytes() for path in set(data.rglob("*.png")) - val}
    assert evaluate(out) == (sum(path.read_bytes() not in trained for path in val), None)
    mark = hashlib.blake2b(json.dumps(sorted(lists["val"])).encode(), digest_size=8).hexdigest()
    for iteration in (2, 3):
        assert train_to(iteration, data, out) == 0
        listed = read_json(out / "examples.json")
        assert {side: [row[:2] for row in listed[side]] for side in lists} == lists
        assert listed["marks"]["val"] == mark


def test_trained_pictures_in_a_stated_val_are_left_out_or_refused(tmp_path, capsys):
    data, out = tmp_path / "data", tmp_path / "out"
    write_noise(data / "train", range(12))
    write_noise(data / "val", range(11, 16))
    assert train_to(1, data, out) == 0
    assert "1 validation picture(s), such as val/b/11.png" in capsys.readouterr().err
    (data / "train/a/0.png").rename(tmp_path / "aside.png")
    assert train_to(2, data, out) == 0
    (tmp_path / "aside.png").rename(data / "val/a/new.png")
    assert train_to(3, data, out) == 0
    assert len(sides(out, data)[1]) == 4
    assert evaluate(out) == (4, None)
    count, caution = evaluate(out, "--split", "all")
    assert (count, "trained on 13 of these 17" in caution) == (17, True)

    shutil.rmtree(data)
    write_noise(data / "train", range(6, 16))
    write_noise(data / "val", range(6))
    assert train_to(4, data, out) == 2
    assert "trained on every validation example" in capsys.readouterr().err


def test_scores_of_pictures_replaced_under_their_names_do_not_compete(data, tmp_path, capsys):
    out = tmp_path / "out"
    with validating(accuracy=[0.9, 0.5]):
        assert train_to(1, data, out) == 0
        write_noise(data, range(40), seed=1)
        assert train_to(2, data, out) == 0
    assert f"val: {len(by_name(data))} replaced" in capsys.readouterr().out
    assert (out / "earlier_1/best_model.npz").exists()


def test_other_data_is_scored_whole(data, tmp_path):
    assert train_to(1, data, tmp_path / "out") == 0
    other = write_noise(tmp_path / "other", range(40), seed=1)
    assert evaluate(tmp_path / "out", "--data", other) == (40, None)


def test_augmented_copies_of_trained_photos_are_not_scored(tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    write_noise(data / "train", range(12))
    write_noise(data / "val", range(12, 20))
    (data / "val/a/12.png").rename(data / "val/a/0_flip.png")
    (data / "val/a/14.png").rename(data / "val/a/1_flip.png")  # photo 1 is of another class
    for iteration in (1, 2):
        assert train_to(iteration, data, out) == 0
        names = [row[0] for row in read_json(out / "examples.json")["val"]]
        assert (len(names), "val/a/0_flip.png" in names) == (7, False)
    assert evaluate(out) == (7, None)


def test_splits_that_number_their_own_photos_hold_no_copies(tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    write_noise(data / "train", range(12))
    write_noise(data / "val", range(4), seed=1)
    (data / "train/a/10.png").rename(data / "train/a/0_flip.png")
    assert train_to(1, data, out) == 0
    assert evaluate(out) == (4, None)
