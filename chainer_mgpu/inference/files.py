"""What the two ``predict.py`` scripts do: a model over pictures and videos, into a folder."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from chainer_mgpu._results.trained import describe_model
from chainer_mgpu._runtime.arguments import check_whole_number
from chainer_mgpu._runtime.files import make_folder, write_json
from chainer_mgpu._runtime.flag_types import whole_number
from chainer_mgpu._runtime.messages import printable
from chainer_mgpu.classification.evaluator import probabilities_of
from chainer_mgpu.classification.transform import resize
from chainer_mgpu.data.picture_files import Picture, find_pictures_and_videos, is_video
from chainer_mgpu.detection.detecting import Detections
from chainer_mgpu.detection.drawing import Prediction, as_coco, draw, find_objects, predict_and_draw
from chainer_mgpu.errors import InputError
from chainer_mgpu.inference.batches import predict_files
from chainer_mgpu.inference.classifier import Classifier
from chainer_mgpu.inference.detector import Detector
from chainer_mgpu.inference.drawings import PREDICTIONS, prepare_drawings
from chainer_mgpu.inference.labels import LabelWriter
from chainer_mgpu.inference.trained_model import TrainedModel
from chainer_mgpu.inference.videos import Frame, Video, writing_video

Paths = Sequence[str | os.PathLike[str]]


def add_video_flag(parser: argparse.ArgumentParser) -> None:
    """Add ``--every``."""
    parser.add_argument(
        "--every",
        type=whole_number(),
        default=1,
        metavar="N",
        help="of a video, each Nth frame (1)",
    )


def detect_files(
    detector: Detector,
    paths: Paths,
    out: str | os.PathLike[str],
    *,
    labels: str | None = None,
    labels_dir: str | os.PathLike[str] | None = None,
    every: int = 1,
    devices: Any = None,
    batchsize: int = 8,
    n_workers: int | None = None,
) -> None:
    """Draw on a copy of each picture and video, write ``predictions.json``, and print a summary.

    Files that cannot be read raise one ``InputError`` at the end, with the others' results kept.

    Args:
        detector: The model, whose own thresholds apply.
        paths: Pictures, videos and folders of them.
        out: The folder for the results. Those of the last prediction into it are removed.
        labels: ``"yolo"`` or ``"voc"``, to label each picture that has no label yet.
        labels_dir: Where the labels go. The default is ``labels`` in ``out``.
        every: Of a video, take each frame whose number this divides.
        devices: Those for pictures, the detector's own first. Videos use only that one.
        batchsize: Pictures or frames at a time.
        n_workers: Loader processes, as for ``PrefetchIterator``.
    """
    check_whole_number("every", every, 1)
    check_whole_number("batchsize", batchsize, 1)
    files, out, names = find_pictures_and_videos(paths), Path(out), detector.label_names
    writer = None
    if labels is not None:
        writer = LabelWriter(labels, Path(labels_dir or out / "labels"), files, names)
    drawings = dict(zip(files, prepare_drawings(files, out), strict=True))

    predictions, errors = [], []
    pictures = [path for path in files if not is_video(path)]
    predict = functools.partial(predict_and_draw, names)
    options = {"n_workers": n_workers, "drawings": [drawings[path] for path in pictures]}
    results = _predict_pictures(predict, detector, pictures, devices, batchsize, **options)
    for result in tqdm(results, total=len(pictures), unit=" pictures", disable=None):
        if isinstance(result, str):
            errors.append(result)
            continue
        predictions.append(result)
        if writer is not None:
            writer.add_picture(result.path, result.shape, result.found)
    places: list[dict[str, Any]] = [{} for _ in predictions]

    for path in filter(is_video, files):
        try:
            video = Video(path, every)
            for frame, found in _detect_in_video(detector, video, batchsize, drawings[path]):
                predictions.append(Prediction(path, frame.pixels.shape[:2], found))
                places.append({"frame": frame.number, "seconds": frame.seconds})
                if writer is not None:
                    writer.add_frame(path, frame.number, frame.pixels, found)
        except InputError as error:
            errors.append(str(error))

    document = as_coco(predictions, names)
    document["info"] = describe_model(detector.path) | {"score_thresh": detector.model.score_thresh}
    for image, place in zip(document["images"], places, strict=True):
        image.update(place)
    write_json(out / PREDICTIONS, document)
    unit = "pictures" if len(pictures) == len(files) else "pictures and frames"
    print(
        f"Found {len(document['annotations'])} objects in {len(predictions)} {unit} with "
        f"{detector.path}. The results are in {out}."
    )
    if writer is not None:
        print(
            f"Wrote {writer.n_written} labels in {writer.folder}, and kept {writer.n_kept} that "
            "were there. Check the new ones before you train on them."
        )
    if errors:
        raise InputError(
            "\n".join([f"{len(errors)} of {len(files)} files were left out:", *errors])
        )


def _detect_in_video(
    detector: Detector, video: Video, batchsize: int, drawing: Path
) -> Iterator[tuple[Frame, Detections]]:
    make_folder(drawing.parent)
    with writing_video(drawing, video.rate) as add_frame:
        for frames in _with_progress(video, batchsize):
            results = find_objects(detector.model, [frame.pixels for frame in frames])
            for frame, found in zip(frames, results, strict=True):
                add_frame(np.asarray(draw(frame.pixels, found, detector.label_names)))
                yield frame, found


def classify_files(
    classifier: Classifier,
    paths: Paths,
    out: str | os.PathLike[str],
    *,
    top: int = 5,
    every: int = 1,
    devices: Any = None,
    batchsize: int = 32,
    n_workers: int | None = None,
) -> None:
    """Print the class of each picture and frame, and write the ``top`` ones to ``out`` as JSON.

    The other arguments, and unreadable files, are as for :func:`detect_files`.
    """
    check_whole_number("top", top, 1)
    check_whole_number("every", every, 1)
    check_whole_number("batchsize", batchsize, 1)
    files, path = find_pictures_and_videos(paths), make_folder(out) / PREDICTIONS
    model, rows = describe_model(classifier.path), []
    for row, result in _classify(classifier, files, every, devices, batchsize, n_workers):
        if isinstance(result, str):
            rows.append({**row, "error": result})
            continue
        likeliest = np.argsort(-result, kind="stable")[:top]
        shares = {classifier.label_names[i]: round(float(result[i]), 6) for i in likeliest}
        name, probability = next(iter(shares.items()))
        rows.append({**row, "class": name, "probability": probability, "top": shares, **model})
        frame = f" frame {row['frame']}" if "frame" in row else ""
        print(f"{printable(row['path'])}{frame}\t{name}\t{probability:.3f}")

    write_json(path, rows)
    if errors := [row["error"] for row in rows if "error" in row]:
        raise InputError(
            f"{errors[0]} In all, {len(errors)} of {len(files)} files could not be read; "
            f"{path} lists them and holds the results of the others."
        )
    print(f"Wrote {path} with {classifier.path}.")


def _classify(
    classifier: Classifier,
    files: list[str],
    every: int,
    devices: Any,
    batchsize: int,
    n_workers: int | None,
) -> Iterator[tuple[dict[str, Any], np.ndarray | str]]:
    """Each picture's or frame's place, with its probabilities or why there are none."""
    pictures = [path for path in files if not is_video(path)]
    transform = functools.partial(resize, size=classifier.settings["size"])
    options = {"n_workers": n_workers, "transform": transform}
    results = _predict_pictures(_probabilities, classifier, pictures, devices, batchsize, **options)
    for path, result in zip(pictures, results, strict=True):
        yield {"path": path}, result
    for path in filter(is_video, files):
        try:
            for frames in Video(path, every).batches(batchsize):
                classes = classifier.predict([frame.pixels for frame in frames])
                for frame, found in zip(frames, classes, strict=True):
                    place = {"path": path, "frame": frame.number, "seconds": frame.seconds}
                    yield place, found.probabilities
        except InputError as error:
            yield {"path": path}, str(error)


def _probabilities(net: Any, pictures: Sequence[Picture]) -> np.ndarray:
    return probabilities_of(net, [np.asarray(picture.pixels) for picture in pictures])


def _predict_pictures(
    predict: Any,
    loaded: TrainedModel,
    paths: list[str],
    devices: Any,
    batchsize: int,
    **options: Any,
) -> Iterator[Any]:
    if paths:
        devices = devices or [loaded.model.device]
        options["pixel_range"] = loaded.pixel_range
        yield from predict_files(predict, loaded.model, paths, devices, batchsize, **options)


def _with_progress(video: Video, batchsize: int) -> Iterator[list[Frame]]:
    with tqdm(total=video.stated_length or None, unit=" frames", disable=None) as bar:
        for frames in video.batches(batchsize):
            yield frames
            bar.update(frames[-1].number + 1 - bar.n)
