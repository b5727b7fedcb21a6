"""predict.py on videos, with labels, and a second time."""

import json
import shutil
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

from chainer_mgpu import Classifier, Detector, InputError, MgpuWarning, inference
from chainer_mgpu.data.files.images import read_header
from chainer_mgpu.datasets import DetectionDataset
from tests.experiment.scripts import call_script, read_json

from .conftest import edit_settings


def predict(result, *flags):
    quick = "-d", "cpu", "--workers", 0, "--threshold", 0.3
    return call_script("ssd/predict.py", result, *flags, *quick)


def read_frames(path):
    capture, frames = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[:, :, ::-1])
    capture.release()
    return frames


@pytest.fixture
def photos(photo, tmp_path):
    folder = tmp_path / "写真 & co"
    (folder / "sub").mkdir(parents=True)
    for name in ("a.jpg", "sub/b.jpg"):
        shutil.copy(photo, folder / name)
    return folder


@pytest.fixture
def video(photo, tmp_path):
    """Six frames, at ten a second, in which the objects move."""
    path = tmp_path / "動画" / "line 100%d.avi"
    path.parent.mkdir()
    with Image.open(photo) as image:
        bgr = np.asarray(image)[:, :, ::-1]
    codec = cv2.VideoWriter.fourcc(*"MJPG")
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, 10, bgr.shape[1::-1])
    for number in range(6):
        writer.write(np.roll(bgr, 4 * number, axis=1))
    writer.release()
    return path


@pytest.mark.parametrize("kind", ["yolo", "voc"])
def test_labels_read_back_as_the_detections_and_never_replace_one(ssd, photos, kind):
    edit_settings(ssd, label_names=["丸 <b>", "a&b", "tri angle"])
    flags = "--labels", kind, "--labels-dir", photos
    assert predict(ssd, photos, *flags) == 0
    found = Detector.load(ssd, device="cpu").predict(photos / "a.jpg", 0.3)
    dataset = DetectionDataset(photos)
    assert len(dataset) == 2
    for _, bbox, label in dataset[:]:
        np.testing.assert_allclose(bbox, found.bbox, atol=1 if kind == "voc" else 0.01)
        assert [dataset.label_names[n] for n in label] == found.names

    (label,) = set(photos.glob("a.*")) - {photos / "a.jpg"}
    label.write_text("corrected")
    for again in ("yolo", "voc"):
        assert predict(ssd, photos, *flags, "--labels", again) == 0
    assert label.read_text() == "corrected"
    assert len(list(photos.glob("a.*"))) == 2


def test_yolo_labels_follow_the_class_list_that_is_there(ssd, photo, tmp_path, capsys):
    flags = "--labels", "yolo", "--labels-dir", tmp_path
    (tmp_path / "classes.txt").write_text("cat\ncircle\n")
    assert predict(ssd, photo, *flags) == 2
    assert 'no line for the model\'s class "square"' in capsys.readouterr().err
    names = ["cat", "triangle", "square", "circle"]
    (tmp_path / "classes.txt").write_text("\n".join(names), "utf-16", newline="\r\n")
    assert predict(ssd, photo, *flags) == 0
    lines = (tmp_path / "val_000.txt").read_text().splitlines()
    expected = Detector.load(ssd, device="cpu").predict(photo, 0.3).names
    assert [names[int(line.split()[0])] for line in lines] == expected != []


@pytest.mark.windows
def test_a_video_is_searched_drawn_and_labelled_frame_by_frame(ssd, video, capsys):
    video.with_name("broken.mp4").write_bytes(b"no video")
    assert predict(ssd, video.parent, "--every", 2, "--labels", "yolo", "-b", 2) == 2
    assert "broken.mp4: is empty, damaged" in capsys.readouterr().err
    out = ssd / "predictions"
    coco = read_json(out / "predictions.json")
    assert [(i["frame"], i["seconds"]) for i in coco["images"]] == [(0, 0), (2, 0.2), (4, 0.4)]
    expected = Detector.load(ssd, device="cpu").predict(read_frames(video)[::2], 0.3)
    scores = np.concatenate([found.score for found in expected])
    np.testing.assert_allclose([row["score"] for row in coco["annotations"]], scores, atol=1e-4)
    (drawn,) = out.glob("*.mp4")
    assert len(read_frames(drawn)) == len(DetectionDataset(out / "labels")) == 3


def test_a_classifier_names_each_frame_and_warns_of_a_video_cut_short(classifier, video, tmp_path):
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    loaded = Classifier.load(classifier, device="cpu")
    with pytest.warns(MgpuWarning, match="of its 6 frames"):
        inference.classify_files(loaded, [video], tmp_path)
    rows = read_json(tmp_path / "predictions.json")
    expected = [found.probabilities.max() for found in loaded.predict(read_frames(video))]
    np.testing.assert_allclose([row["probability"] for row in rows], expected, atol=1e-5)
    assert rows[1]["frame"] == 1
    assert rows[1]["model"] == "分類/model.npz"


def test_a_second_prediction_removes_the_firsts_drawings_and_nothing_else(ssd, photos, video):
    out = ssd / "predictions"
    assert predict(ssd, photos, video) == 0
    drawing = next(out.rglob("a.jpg"))
    assert read_header(drawing).is_drawing
    shutil.copy(drawing, out / "kept.jpg")
    assert predict(ssd, photos / "a.jpg", "--best") == 0
    assert {path.name for path in out.glob("[!.]*")} == {"a.jpg", "kept.jpg", "predictions.json"}
    assert read_json(out / "predictions.json")["info"]["model"] == "検出/best_model.npz"


def test_a_picture_that_only_a_predictions_file_names_stays(ssd, photo):
    out = ssd / "predictions"
    out.mkdir()
    shutil.copy(photo, out / "old.jpg")
    (out / "predictions.json").write_text(json.dumps({"images": [{"file_name": "new/old.png"}]}))
    assert predict(ssd, photo) == 0
    assert {path.name for path in out.glob("*.jpg")} == {"old.jpg", "val_000.jpg"}
    assert "new/old.png" in (out / "predictions-earlier-1.json").read_text()
    assert predict(ssd, photo) == 0
    assert len(list(out.glob("predictions*.json"))) == 2


def test_a_drawing_never_replaces_a_photo(ssd, photos, photo, tmp_path, capsys):
    shutil.copy(photo, tmp_path / "a.jpg")
    assert predict(ssd, tmp_path / "a.jpg", "--out", photos) == 2
    assert "would be replaced" in capsys.readouterr().err
    assert (photos / "a.jpg").read_bytes() == photo.read_bytes()


@pytest.mark.parametrize("name", ["every", "batchsize"])
def test_a_bad_count_is_refused_before_the_last_results_are_removed(ssd, video, tmp_path, name):
    earlier = tmp_path / "out" / "predictions.json"
    earlier.parent.mkdir()
    earlier.write_text("{}")
    with pytest.raises(InputError, match=f"{name} is 0"):
        inference.detect_files(Detector.load(ssd, device=-1), [video], earlier.parent, **{name: 0})
    assert earlier.exists()


def test_keeping_no_class_is_refused(classifier, photo, tmp_path):
    with pytest.raises(InputError, match="top is 0"):
        inference.classify_files(Classifier.load(classifier, device=-1), [photo], tmp_path, top=0)


def test_a_video_that_took_a_drawings_place_stays(ssd, video, photo):
    assert predict(ssd, video) == 0
    (drawn,) = (ssd / "predictions").glob("*.mp4")
    shutil.copy(video, drawn)
    assert predict(ssd, photo) == 0
    assert predict(ssd, video) == 2
    assert drawn.read_bytes() == video.read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="a path has at most 260 characters there")
def test_the_longest_names_are_drawn_and_labelled(ssd, photo, tmp_path):
    (tmp_path / "long").mkdir()
    stems = ["写" * 83 + end for end in ("ab", "ac")]
    for stem in stems:
        shutil.copy(photo, tmp_path / "long" / f"{stem}.jpg")
    assert predict(ssd, tmp_path / "long", "--labels", "voc") == 0
    assert len(list((ssd / "predictions").glob("*.jpg"))) == 2
    assert sorted(path.stem for path in (ssd / "predictions/labels").iterdir()) == stems


def test_a_drawing_that_cannot_be_written_does_not_end_the_others(ssd, photos, capsys):
    (ssd / "predictions/a.jpg.partial").mkdir(parents=True)
    assert predict(ssd, photos) == 1
    assert "1 of 2 files were left out" in capsys.readouterr().err
    images = read_json(ssd / "predictions/predictions.json")["images"]
    assert [image["file_name"] for image in images] == ["sub/b.jpg"]
