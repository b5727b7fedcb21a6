"""A model over pictures and videos, into a folder."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from chainer_mgpu._drawing.boxes import save_drawing
from chainer_mgpu._results.trained import describe_model
from chainer_mgpu._runtime.arguments import check_whole_number
from chainer_mgpu._runtime.files import make_folder, write_json
from chainer_mgpu._runtime.flag_types import whole_number
from chainer_mgpu._runtime.messages import count_of, printable
from chainer_mgpu._scoring.sharing import fit_to_share
from chainer_mgpu.classification.evaluator import probabilities_of
from chainer_mgpu.classification.transform import resize
from chainer_mgpu.data.files.images import find_images, is_video
from chainer_mgpu.data.picture_files import Picture, mirrored_names
from chainer_mgpu.detection.drawing import Prediction, as_coco, draw, find_objects
from chainer_mgpu.errors import InputError, MgpuError, RunError
from chainer_mgpu.inference.batches import predict_files
from chainer_mgpu.inference.classifier import TrainedClassifier
from chainer_mgpu.inference.detector import TrainedDetector
from chainer_mgpu.inference.drawings import PREDICTIONS, prepare_drawings, protect_other_predictions
from chainer_mgpu.inference.labels import LabelWriter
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
    detector: TrainedDetector,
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

    Files that cannot be read or written raise one error at the end, with the others' results kept.

    Args:
        detector: The model, whose own thresholds apply.
        paths: Pictures, videos and folders of them.
        out: The folder for the results. Those of the last prediction into it are removed.
        labels: ``"yolo"`` or ``"voc"``, to label each picture that has no label yet. Labels
            that are there already decide the format and the class numbers.
        labels_dir: Where the labels go. The default is ``labels`` in ``out``.
        every: Of a video, take each frame whose number this divides.
        devices: Those for pictures, the detector's own first. Videos use only that one.
        batchsize: Pictures or frames at a time.
        n_workers: Loader processes, as for ``PrefetchIterator``.
    """
    check_whole_number("every", every, 1)
    check_whole_number("batchsize", batchsize, 1)
    files, out, names = find_images(paths, videos=True), Path(out), detector.label_names
    writer = None
    if labels is not None:
        folder = Path(labels_dir or out / "labels")
        writer = LabelWriter(labels, folder, files, names, is_apart=not labels_dir)
    drawings = dict(zip(files, prepare_drawings(files, out), strict=True))

    def in_video(path: str) -> Iterator[tuple[Frame, Prediction]]:
        video = Video(path, every, detector.pixel_range)
        make_folder(drawings[path].parent)
        with writing_video(drawings[path], video.rate) as add_frame:
            for frames in video.batches(batchsize, shows_progress=True):
                results = find_objects(detector.model, [frame.pixels for frame in frames])
                for frame, found in zip(frames, results, strict=True):
                    add_frame(np.asarray(draw(frame.pixels, found, names)))
                    yield frame, Prediction(path, frame.pixels.shape[:2], found)

    def in_pictures(pictures: list[str]) -> Iterable[Prediction | MgpuError | str]:
        results = predict_files(
            functools.partial(_detect_and_draw, names),
            detector.model,
            pictures,
            devices or [detector.model.device],
            batchsize,
            n_workers=n_workers,
            drawings=[drawings[path] for path in pictures],
            pixel_range=detector.pixel_range,
        )
        return tqdm(results, total=len(pictures), unit=" pictures", disable=None)

    predictions, places, errors = [], [], dict[str, MgpuError]()
    for path, frame, result in _each_result(files, in_pictures, in_video):
        if isinstance(result, MgpuError):
            errors[path] = result
            continue
        predictions.append(result)
        places.append(_place_of(frame))
        if writer is not None:
            try:
                writer.add(result, frame)
            except MgpuError as error:
                errors[path] = error

    shared = _names_to_share(files)
    document = as_coco([each._replace(path=shared[each.path]) for each in predictions], names)
    document["info"] = fit_to_share(describe_model(detector.path))
    document["info"]["score_thresh"] = detector.model.score_thresh
    for image, place in zip(document["images"], places, strict=True):
        image.update(place)
    write_json(out / PREDICTIONS, document)
    found = count_of(len(document["annotations"]), "object")
    searched = count_of(len(predictions), "picture")
    if any(map(is_video, files)):
        searched += " and frames"
    print(
        f"Found {found} in {searched} with {detector.path}, at --score-thresh "
        f"{detector.model.score_thresh:g}. The results are in {out}."
    )
    if writer is not None:
        print(
            f"Wrote {writer.n_written} {writer.format} labels in {writer.folder}, and kept "
            f"{writer.n_kept} that were there. Check the new ones before you train on them."
        )
    if errors:
        lines = [f"{len(errors)} of {len(files)} files were left out:", *map(str, errors.values())]
        is_input = all(isinstance(error, InputError) for error in errors.values())
        raise (InputError if is_input else RunError)("\n".join(lines))


def _detect_and_draw(
    label_names: Sequence[str], model: Any, pictures: Sequence[Any]
) -> list[Prediction | MgpuError]:
    results: list[Prediction | MgpuError] = []
    detections = find_objects(model, [picture.pixels for picture in pictures])
    for (path, drawing, pixels), found in zip(pictures, detections, strict=True):
        try:
            save_drawing(drawing, draw(pixels, found, label_names))
            results.append(Prediction(path, pixels.shape[:2], found))
        except MgpuError as error:
            results.append(error)
    return results


def classify_files(
    classifier: TrainedClassifier,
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
    files, listing = find_images(paths, videos=True), make_folder(out) / PREDICTIONS

    protect_other_predictions(listing.parent)

    def in_video(path: str) -> Iterator[tuple[Frame, np.ndarray]]:
        for frames in Video(path, every, classifier.pixel_range).batches(batchsize):
            results = classifier.predict([frame.pixels for frame in frames])
            yield from zip(frames, [found.probabilities for found in results], strict=True)

    in_pictures = functools.partial(
        predict_files,
        _probabilities,
        classifier.model,
        devices=devices or [classifier.model.device],
        batchsize=batchsize,
        n_workers=n_workers,
        transform=functools.partial(resize, size=classifier.settings["size"]),
        pixel_range=classifier.pixel_range,
    )
    model, shared = fit_to_share(describe_model(classifier.path)), _names_to_share(files)
    rows, errors = [], []
    for path, frame, result in _each_result(files, in_pictures, in_video):
        row = {"path": shared[path], **_place_of(frame)}
        if isinstance(result, MgpuError):
            rows.append({**row, "error": str(result).replace(printable(path), shared[path])})
            errors.append(result)
            continue
        likeliest = np.argsort(-result, kind="stable")[:top]
        shares = {classifier.label_names[i]: round(float(result[i]), 6) for i in likeliest}
        name, probability = next(iter(shares.items()))
        rows.append({**row, "class": name, "probability": probability, "top": shares, **model})
        number = "" if frame is None else f" frame {frame.number}"
        print(f"{printable(path)}{number}\t{name}\t{probability:.3f}")

    write_json(listing, rows)
    if errors:
        raise InputError(
            f"{errors[0]} In all, {len(errors)} of {len(files)} files could not be read; "
            f"{listing} lists them and holds the results of the others."
        )
    print(f"Wrote {listing} with {classifier.path}.")


def _probabilities(net: Any, pictures: Sequence[Picture]) -> Any:
    return probabilities_of(net, [np.asarray(picture.pixels) for picture in pictures])


def _each_result(
    files: list[str],
    in_pictures: Callable[[list[str]], Iterable[Any]],
    in_video: Callable[[str], Iterable[tuple[Frame, Any]]],
) -> Iterator[tuple[str, Frame | None, Any]]:
    """The path of each picture and frame, with its result or the error that it met."""
    if pictures := [path for path in files if not is_video(path)]:
        for path, result in zip(pictures, in_pictures(pictures), strict=True):
            yield path, None, InputError(result) if isinstance(result, str) else result
    for path in filter(is_video, files):
        try:
            for frame, result in in_video(path):
                yield path, frame, result
        except MgpuError as error:
            yield path, None, error


def _names_to_share(files: list[str]) -> dict[str, str]:
    """A relative path stays as it was given. An absolute one is cut to where its drawing goes."""
    pairs = zip(files, mirrored_names(files), strict=True)
    return {path: name.as_posix() if os.path.isabs(path) else path for path, name in pairs}


def _place_of(frame: Frame | None) -> dict[str, Any]:
    return {} if frame is None else {"frame": frame.number, "seconds": frame.seconds}
