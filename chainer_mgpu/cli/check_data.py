"""``check-data``: list every problem in a data set, count its classes and draw it."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import trange

from chainer_mgpu._drawing.tables import format_table
from chainer_mgpu._runtime.flag_types import whole_number
from chainer_mgpu._runtime.messages import printable, quote
from chainer_mgpu._runtime.sizes import parse_size, shape_of, spell_size
from chainer_mgpu.check_data import charts
from chainer_mgpu.check_data.summary import Summary, summarize
from chainer_mgpu.data.detection import add_exif_flag
from chainer_mgpu.data.files.depth import add_pixel_range_flag
from chainer_mgpu.data.files.images import is_drawing
from chainer_mgpu.data.files.problems import Problems
from chainer_mgpu.data.files.tree import Tree
from chainer_mgpu.data.json_lines import JsonLinesDataset
from chainer_mgpu.data.readiness import review
from chainer_mgpu.data.selection import select
from chainer_mgpu.detection.fpn.sizing import choose_size
from chainer_mgpu.errors import BAD_INPUT_EXIT_CODE, InputError, MgpuWarning, RunError

# The words of ``train --task``, and their nouns.
_TASKS = {
    "auto": "auto",
    "detect": "detection",
    "classify": "classification",
    "detection": "detection",
    "classification": "classification",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DIR", help="a data folder, or a data.yaml, COCO, CSV or JSON Lines file"
    )
    parser.add_argument(
        "--out", default="check-data", help="folder for the pictures (default: %(default)s)"
    )
    parser.add_argument(
        "--task",
        choices=list(_TASKS),
        default="auto",
        metavar="{detect,classify}",
        help="how to read the folder (default: detect if it has boxes)",
    )
    add_exif_flag(parser)
    add_pixel_range_flag(parser)
    parser.add_argument(
        "--size",
        type=parse_size,
        help="the --size that you will train with (default: as train chooses it on a CPU)",
    )
    parser.add_argument(
        "--tile", type=whole_number(1, 10**6), help="the --tile that you will train with"
    )


def run(args: argparse.Namespace) -> int:
    problems = Problems()
    with warnings.catch_warnings(record=True) as caught, problems.collecting():
        warnings.simplefilter("always", MgpuWarning)
        if args.data.lower().endswith((".jsonl", ".ndjson")):
            _check_json_lines(args.data, problems)
        else:
            _check_images(args, problems)
    for warning in caught:
        if issubclass(warning.category, MgpuWarning):
            problems.note(str(warning.message))
    for kind, messages in (("warning", problems.notes), ("error", problems.errors)):
        for message in messages:
            print(f"{kind}: {message}")
    verdict = "Fix the errors first." if problems.errors else "The data is ready for training."
    print(f"{len(problems.errors):,} error(s), {len(problems.notes):,} warning(s). {verdict}")
    return BAD_INPUT_EXIT_CODE if problems.errors else 0


def _check_json_lines(path: str, problems: Problems) -> None:
    dataset = JsonLinesDataset(path)
    for i in trange(
        len(dataset), desc="Parsing", unit=" records", delay=2, leave=False, disable=None
    ):
        with problems.collecting():
            dataset.get_example(i)
    print(f"{path}: JSON Lines, {len(dataset):,} records\n")


def _check_images(args: argparse.Namespace, problems: Problems) -> None:
    tree = Tree(args.data, problems)
    found = summarize(tree, _TASKS[args.task], args.exif_boxes or "auto", args.pixel_range)
    if not found.classes:
        raise InputError(f"{tree.name}: no picture can be read. Replace the files named above.")
    splits = {}
    for name in ("train", "val", *sorted({"test"} & set(found.splits.found))):
        with problems.collecting():
            splits[name] = [
                i for i in found.splits.select(name, tree.name, problems) if i in found.classes
            ]
    with problems.collecting():
        for name in ("train", "val"):
            if splits.get(name) == []:
                raise InputError(f"{tree.name}: no picture of {name} can be read. Replace them.")
        if "train" in splits and "val" in splits:
            train, val = select([found], splits["train"]), select([found], splits["val"])
            size = _input_size(args, train) if found.bboxes else None
            review(train, val, size, args.tile, problems)
    counts = {name: found.count_classes(examples) for name, examples in splits.items()}
    for name, number in zip(found.label_names, counts.get("train", ()), strict=False):
        if not number:
            problems.note(f"{tree.name}: the class {quote(name)} has no example in train.")

    total = found.count_classes(found.classes)
    boxes = f", {total.sum():,} boxes" if found.bboxes else ""
    amounts = f"{len(found.classes):,} pictures{boxes}, {len(total):,} classes"
    print(f"{tree.name}: {found.format}, {amounts}")
    if found.pixel_range:
        print("Pixel range: {:g} is black and {:g} white.".format(*found.pixel_range))
    print(f"Splits: {printable(', '.join(found.splits.names()))}. ", end="")
    print(f"val is {found.splits.origin_of_val()}.\n")
    rows = [["class", *counts, "all"]]
    for label, name in enumerate(found.label_names):
        numbers = (f"{column[label]:,}" for column in (*counts.values(), total))
        rows.append([printable(name), *numbers])
    rows.append(
        ["(pictures)", *(f"{len(members):,}" for members in (*splits.values(), found.classes))]
    )
    if found.bboxes:
        are_empty = {i: not len(labels) for i, labels in found.classes.items()}
        empty = (sum(map(are_empty.__getitem__, m)) for m in (*splits.values(), found.classes))
        rows.append(["(with no box)", *(f"{number:,}" for number in empty)])
    print(format_table(["<", *[">9"] * (len(counts) + 1)], rows), end="\n\n")
    _draw(found, counts or {"all": total}, Path(args.out))


def _input_size(args: argparse.Namespace, train: Any) -> str:
    """That of the default detector."""
    given = args.size or args.tile
    return spell_size(shape_of(given) if given else choose_size(train))


def _draw(found: Summary, counts: dict[str, np.ndarray], out: Path) -> None:
    paths = [out / "samples.jpg", out / "classes.png"]
    if found.bboxes and any(map(len, found.classes.values())):
        paths.append(out / "box-sizes.png")
    taken = [path for path in paths if path.is_file()]
    if taken and not is_drawing(str(paths[0])):  # only that one carries our mark
        raise InputError(f"{taken[0]} would be replaced by a drawing. Pass another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        charts.draw_samples(found, paths[0])
        charts.draw_class_balance(found, counts, paths[1])
        if len(paths) > 2:
            charts.draw_box_sizes(found, paths[2])
    except (OSError, RunError) as error:
        cause = getattr(error.__cause__ or error, "strerror", None) or error
        raise InputError(
            f"--out {out}: cannot write the pictures there ({cause}). Close any "
            "viewer that shows them, or choose another folder."
        ) from error
    print(f"Drew {', '.join(map(str, paths))}\n")
