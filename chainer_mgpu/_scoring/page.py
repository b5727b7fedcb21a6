"""One HTML file that needs no other file and runs no script. Whatever it is given stays text."""

from __future__ import annotations

import base64
import contextlib
import html
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from chainer_mgpu._runtime.files import replacing
from chainer_mgpu._runtime.messages import printable, shorten
from chainer_mgpu._scoring.confusion import count_pairs, most_confused
from chainer_mgpu._scoring.thresholds import Rows, ThresholdScores

REPORT = "report.html"
MOST_CLASSES = 30  # in the confusion matrix, and with a table of thresholds each
_MOST_ROWS = 1000
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1e21; background: #fff;
       max-width: 1240px; margin: 0 auto; padding: 1rem 1.5rem 3rem; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d5d9de; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1rem 1rem; }
dt { color: #59616b; } dd { margin: 0; } dd, figcaption { overflow-wrap: anywhere; }
.figures { display: flex; flex-wrap: wrap; gap: .7rem; }
.figures div { background: #f1f4f7; border-radius: 6px; padding: .5rem 1rem; }
.figures b { display: block; font-size: 1.6rem; }
.scroll { overflow-x: auto; margin: .8rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .15rem .7rem; text-align: right; border-bottom: 1px solid #e6e9ec; }
.text { text-align: left; }
.matrix td { text-align: center; border: 1px solid #e6e9ec; min-width: 1.6rem; }
.matrix thead th { writing-mode: vertical-rl; text-align: right; }
img { max-width: 100%; } summary { cursor: pointer; }
.gallery { display: flex; flex-wrap: wrap; gap: 1.2rem; align-items: flex-start; }
figure { margin: 0; } figure.small { width: 224px; }
.panels { display: flex; gap: .6rem; } .panels div { min-width: 0; } .panels img { display: block; }
"""


def shrink(pixels: np.ndarray, side: int) -> Image.Image:
    picture = Image.fromarray(pixels)
    picture.thumbnail((side, side))
    return picture


def remove_earlier_plot(path: Path) -> None:
    """Remove a plot if the report beside it shows it, which proves that it is no user's file."""
    with contextlib.suppress(OSError):
        if base64.b64encode(path.read_bytes()) in path.with_name(REPORT).read_bytes():
            path.unlink()


class Page:
    def __init__(self, title: str, facts: Mapping[str, object]) -> None:
        self._title = title
        items = "".join(_tag("dt", key) + _tag("dd", value) for key, value in facts.items())
        self._parts = [_tag("h1", title), f"<dl>{items}</dl>"]

    def heading(self, text: str) -> None:
        self._parts.append(_tag("h2", text))

    def paragraph(self, text: str) -> None:
        self._parts.append(_tag("p", text))

    def figures(self, values: Mapping[str, str]) -> None:
        boxes = "".join(f"<div>{_tag('b', v)}{_text(name)}</div>" for name, v in values.items())
        self._parts.append(f'<div class="figures">{boxes}</div>')

    def table(self, rows: Rows, folded_under: str | None = None) -> None:
        """The first row is the header. A column that is headed ``class`` holds names."""
        kinds = [' class="text"' if title == "class" else "" for title in rows[0]]
        lines = []
        for number, row in enumerate(rows[: _MOST_ROWS + 1]):
            tag = "td" if number else "th"
            cells = (_tag(tag, cell, kind) for cell, kind in zip(row, kinds, strict=True))
            lines.append(f"<tr>{''.join(cells)}</tr>")
        table = f'<div class="scroll"><table>{"".join(lines)}</table></div>'
        if len(rows) > len(lines):
            table += _tag("p", f"metrics.json has the other {len(rows) - len(lines):,} rows.")
        if folded_under is not None:
            table = f"<details>{_tag('summary', folded_under)}{table}</details>"
        self._parts.append(table)

    def threshold_tables(self, scores: ThresholdScores, label_names: Sequence[str]) -> None:
        self.table(scores.rows_by_threshold(), "By threshold: the mean of the classes")
        for row, label in enumerate(scores.labels[:MOST_CLASSES]):
            self.table(scores.rows_by_threshold(row), f"By threshold: {label_names[label]}")
        if len(scores.labels) > MOST_CLASSES:
            self.paragraph("metrics.json has the other classes.")

    def confusion(
        self,
        true: np.ndarray,
        found: np.ndarray,
        label_names: Sequence[str],
        has_background: bool = False,
    ) -> None:
        """With ``has_background``, the label after the last class stands for no object."""
        n_class = len(label_names)
        labels = most_confused(true, found, n_class, MOST_CLASSES)
        rows = columns = [label_names[label] for label in labels]
        self.heading("Confusion matrix")
        self.paragraph("Each row is a true class, and each column is what was found.")
        if len(labels) < n_class:
            self.paragraph(f"These are the {len(labels)} classes with the most mistakes.")
        if has_background:
            labels = np.append(labels, n_class)
            rows, columns = [*rows, "(no object)"], [*columns, "(missed)"]
        self._matrix(count_pairs(true, found, labels), rows, columns)

    def _matrix(self, counts: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> None:
        """The colour is the share of the row, so that rare classes show too."""
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        head = "".join(_tag("th", shorten(name, 40)) for name in ["", *columns])
        lines = []
        for name, row_counts, row_shares in zip(rows, counts, shares, strict=True):
            cells = [_tag("th", shorten(name, 40))]
            for count, share in zip(row_counts, row_shares, strict=True):
                style = f' style="background: rgba(0, 114, 178, {0.6 * share:.2f})"'
                cells.append(_tag("td", count or "", style))
            lines.append(f"<tr>{''.join(cells)}</tr>")
        table = f'<table class="matrix"><thead><tr>{head}</tr></thead>{"".join(lines)}</table>'
        self._parts.append(f'<div class="scroll">{table}</div>')

    def plot(self, path: Path, description: str) -> None:
        self._parts.append(_image(path.read_bytes(), "png", description))

    def gallery(self, entries: Sequence[tuple[Mapping[str, Image.Image], Sequence[str]]]) -> None:
        """Each entry has its pictures, by title, and the lines of its caption."""
        figures = []
        for pictures, caption in entries:
            panels = ""
            for title, picture in pictures.items():
                jpeg = io.BytesIO()
                picture.save(jpeg, "JPEG", quality=85)
                panels += f"<div>{_text(title)}{_image(jpeg.getvalue(), 'jpeg', title)}</div>"
            kind = ' class="small"' if len(pictures) < 2 else ""
            figures.append(
                f'<figure{kind}><div class="panels">{panels}</div>'
                f"<figcaption>{'<br>'.join(map(_text, caption))}</figcaption></figure>"
            )
        self._parts.append(f'<div class="gallery">{"".join(figures)}</div>')

    def save(self, path: Path) -> None:
        head = [
            '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"{_tag('title', self._title)}<style>{_STYLE}</style></head><body>",
        ]
        with replacing(path) as file:
            file.write("\n".join([*head, *self._parts, "</body></html>\n"]).encode())


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _tag(name: str, value: object, attributes: str = "") -> str:
    return f"<{name}{attributes}>{_text(value)}</{name}>"


def _image(content: bytes, kind: str, description: str) -> str:
    data = base64.b64encode(content).decode()
    return f'<img alt="{_text(description)}" src="data:image/{kind};base64,{data}">'
