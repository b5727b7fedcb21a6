"""The pictures of check-data: samples, class balance and box sizes."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from chainer_mgpu._drawing.boxes import class_colour, draw_boxes, save_drawing
from chainer_mgpu._drawing.figures import axis_label, drawing
from chainer_mgpu._drawing.fonts import legible, load_font
from chainer_mgpu._runtime.messages import printable, shorten
from chainer_mgpu.check_data.summary import Summary

_COLUMNS, _ROWS, _GAP, _CAPTION = 4, 4, 8, 22
_LONGEST_NAME = 30
_MOST_BARS = 40
_MOST_POINTS = 3000  # for each class
_MOST_SERIES = 10


def draw_samples(found: Summary, path: Path) -> None:
    """A sheet of examples that shows the rare classes too."""
    chosen = _choose_samples(found, _COLUMNS * _ROWS)
    width = 400 if found.bboxes else 240
    shape = np.median([found.sizes[i][0] / found.sizes[i][1] for i in chosen])
    height = round(width * min(max(float(shape), 0.5), 1.25))
    step_x, step_y = width + _GAP, height + _CAPTION + _GAP
    size = min(len(chosen), _COLUMNS) * step_x, math.ceil(len(chosen) / _COLUMNS) * step_y
    sheet = Image.new("RGB", (size[0] + _GAP, size[1] + _GAP), "white")
    for n, i in enumerate(chosen):
        picture = Image.fromarray(found.read_pixels(i))
        scale = min(width / picture.width, height / picture.height)
        picture = picture.resize(tuple(max(round(side * scale), 1) for side in picture.size))  # type: ignore[arg-type]
        captions = [shorten(found.label_names[label], 24) for label in found.classes[i]]
        caption = shorten(printable(os.path.basename(found.path(i))), 44)
        if found.bboxes:
            bbox = found.bboxes[i] * scale
            picture = draw_boxes(np.asarray(picture), bbox, captions, found.classes[i])
        else:
            caption = f"{captions[0]}: {caption}"
        tile = Image.new("RGB", (width, height + _CAPTION), "white")  # which crops a long caption
        tile.paste(picture, (0, height - picture.height))
        ImageDraw.Draw(tile).text(
            (0, height + 3), legible(caption), "black", load_font(caption, 14)
        )
        sheet.paste(tile, (_GAP + n % _COLUMNS * step_x, _GAP + n // _COLUMNS * step_y))
    save_drawing(path, sheet)


def draw_class_balance(found: Summary, counts: Mapping[str, np.ndarray], path: Path) -> None:
    """Bars for each class and split; of many classes, the largest and the smallest."""
    order = np.argsort(-found.count_classes(found.classes), kind="stable")
    title = "Class balance"
    if len(order) > _MOST_BARS:
        title += f": the {_MOST_BARS // 2} largest and smallest of {len(order):,} classes"
        order = np.r_[order[: _MOST_BARS // 2], order[-_MOST_BARS // 2 :]]
    names = [found.label_names[label] for label in order]
    height = 1.6 + len(order) * (0.1 + 0.13 * len(counts))
    thickness = 0.8 / len(counts)
    with drawing(path, (7, height), names) as axes:
        for n, numbers in enumerate(counts.values()):
            places = np.arange(len(order)) - 0.4 + (n + 0.5) * thickness
            bars = axes.barh(places, numbers[order], thickness, color=class_colour(n))
            axes.bar_label(bars, fmt="{:,.0f}", fontsize=8, padding=2)
        axes.set_yticks(range(len(order)), [axis_label(name, _LONGEST_NAME) for name in names])
        axes.set(title=title, xlabel="boxes" if found.bboxes else "pictures")
        axes.set_ylim(len(order) - 0.5, -0.5)
        axes.margins(x=0.1)
        axes.xaxis.get_major_locator().set_params(integer=True, steps=[1, 2, 5, 10])
        axes.figure.legend(axes.containers, list(counts), loc="outside right upper")


def draw_box_sizes(found: Summary, path: Path) -> None:
    """Each box's sides as fractions of its image's, which is what a detector's input size meets."""
    sides = np.concatenate(
        [(found.bboxes[i][:, 2:] - found.bboxes[i][:, :2]) / found.sizes[i] for i in found.classes]
    )
    labels = np.concatenate(list(found.classes.values()))
    counts = np.bincount(labels)
    common = [int(n) for n in np.argsort(-counts, kind="stable")[:_MOST_SERIES] if counts[n]]
    series = [(found.label_names[n], labels == n) for n in common]
    colours = [class_colour(n) for n in (common if len(counts) <= _MOST_SERIES else range(10))]
    if not np.isin(labels, common).all():
        series.insert(0, ("other classes", ~np.isin(labels, common)))
        colours.insert(0, "#cccccc")
    names = [name for name, _ in series]
    low = min(0.02, float(sides.min(initial=1)) / 1.5)
    with drawing(path, (7, 5), names) as axes:
        for (_, members), colour in zip(series, colours, strict=False):
            points = sides[members][:: math.ceil(members.sum() / _MOST_POINTS)]
            axes.scatter(points[:, 1], points[:, 0], 9, colour, alpha=0.5, linewidths=0)
        axes.set(xscale="log", yscale="log", xlim=(low, 1.1), ylim=(low, 1.1), aspect="equal")
        axes.set(
            title="Box sizes", xlabel="width / picture width", ylabel="height / picture height"
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.grid(alpha=0.3, which="both")
        # Matplotlib hides an entry that starts with an underscore.
        captions = [re.sub("^_", " _", axis_label(name, _LONGEST_NAME)) for name in names]
        axes.figure.legend(axes.collections, captions, loc="outside right upper", markerscale=2)


def _choose_samples(found: Summary, count: int) -> list[int]:
    examples = np.random.RandomState(0).permutation(list(found.classes)).tolist()
    by_class: dict[int, list[int]] = {}
    for i in examples:
        for label in set(found.classes[i].tolist()) or {-1}:
            by_class.setdefault(label, []).append(i)
    rounds = itertools.zip_longest(*sorted(by_class.values(), key=len))
    chosen = dict.fromkeys(i for row in itertools.islice(rounds, count) for i in row)
    return [i for i in chosen if i is not None][:count]
