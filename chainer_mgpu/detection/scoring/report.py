"""A detector's evaluation as a table, as JSON, as plots and as one page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from chainer_mgpu._drawing.figures import axis_label, drawing
from chainer_mgpu._drawing.tables import format_table, score_or_none, score_text
from chainer_mgpu._runtime.files import write_json
from chainer_mgpu._scoring.confusion import MOST_CLASSES_IN_JSON, count_pairs
from chainer_mgpu._scoring.page import REPORT, Page, remove_earlier_plot
from chainer_mgpu._scoring.sharing import describe_scoring, picture_namer
from chainer_mgpu._scoring.thresholds import THRESHOLDS, Rows, ThresholdScores
from chainer_mgpu.detection.scoring import report_page
from chainer_mgpu.detection.scoring.matching import Matches, score_thresholds
from chainer_mgpu.detection.scoring.metrics import ImageResult, VOCScores, coco_scores

_CURVES_PER_PLOT = 10  # Matplotlib's colours repeat after that
_PLOTS_ON_THE_PAGE = 10
_COCO_SUMMARY = (
    "COCO mAP {map} (IoU 0.5: {map50}, IoU 0.75: {map75}; "
    "small {map_small}, medium {map_medium}, large {map_large})"
)


def write_report(
    out: Path,
    results: Sequence[ImageResult],
    label_names: Sequence[str],
    dataset: Any = None,
    about: Mapping[str, Any] | None = None,
) -> str:
    """Write ``report.html``, ``metrics.json`` and the plots into ``out``, and return tables.

    Args:
        out: A folder that exists.
        results: From ``DetectionEvaluator.collect``.
        label_names: The model's classes.
        dataset: The ``DetectionDataset`` that was scored, from which the worst pictures are shown.
        about: What the page and the JSON say first, such as the model and the data.
    """
    name_of, about = picture_namer(dataset, about), describe_scoring(about, dataset)
    n_class = len(label_names)
    voc, coco = VOCScores(results, n_class), coco_scores(results, label_names)
    counted = np.concatenate([result.label[~result.is_difficult] for result in results])
    counts = np.bincount(counted, minlength=n_class)
    thresholds = score_thresholds(results, counts)
    matches = [Matches(result, float(THRESHOLDS[thresholds.best])) for result in results]
    pairs = np.array([pair for match in matches for pair in match.pairs(n_class)], np.int64)
    pairs = pairs.reshape(-1, 2)

    classes, ap_rows = _by_class(voc, counts.tolist(), label_names)
    metrics = {
        **about,
        "images": len(results),
        "map_voc07": score_or_none(voc.map(True)),
        "map_all_points": score_or_none(voc.map(False)),
        "coco": {name: score_or_none(value) for name, value in coco.items()},
        "classes": classes,
        "thresholds": thresholds.as_dict(label_names),
        "confusion": None,
    }
    if n_class <= MOST_CLASSES_IN_JSON:
        metrics["confusion"] = count_pairs(
            pairs[:, 0], pairs[:, 1], np.arange(n_class + 1)
        ).tolist()
    write_json(out / "metrics.json", metrics)

    coco_text = _COCO_SUMMARY.format_map({name: score_text(x) for name, x in coco.items()})
    page = Page("Evaluation of a detector", {**about, "pictures": len(results)})
    page.figures(_main_figures(voc, thresholds))
    page.heading("Average precision")
    page.table(ap_rows)
    page.paragraph(coco_text)
    for path in _plot_curves(out, voc, label_names)[:_PLOTS_ON_THE_PAGE]:
        page.plot(path, "Precision against recall")
    _add_thresholds(page, out, thresholds, label_names)
    page.confusion(pairs[:, 0], pairs[:, 1], label_names, has_background=True)
    if dataset is not None:
        report_page.add_worst_pictures(page, results, matches, label_names, dataset, name_of)
    page.save(out / REPORT)

    parts = [format_table(">>><", ap_rows), coco_text]
    parts += [format_table(">>>>", thresholds.rows_by_threshold()), _advice(thresholds)]
    if thresholds.threshold is not None:
        parts.append(format_table(">>>><", thresholds.rows_by_class(label_names)))
    return "\n\n".join(parts)


def _by_class(
    voc: VOCScores, counts: list[int], label_names: Sequence[str]
) -> tuple[dict[str, Any], Rows]:
    """The average precisions for JSON, and as a table."""
    classes = {}
    rows: Rows = [("objects", "AP VOC07", "AP all points", "class")]
    for name, count, ap07, ap in zip(label_names, counts, voc.ap(True), voc.ap(False), strict=True):
        figures = {"ap_voc07": score_or_none(ap07), "ap_all_points": score_or_none(ap)}
        classes[name] = {"objects": count, **figures}
        rows.append((count, score_text(ap07), score_text(ap), name))
    rows.append((sum(counts), score_text(voc.map(True)), score_text(voc.map(False)), "(mean)"))
    return classes, rows


def _main_figures(voc: VOCScores, thresholds: ThresholdScores) -> dict[str, str]:
    figures = {"mAP, all points": score_text(voc.map(False))}
    if thresholds.threshold is not None:
        precision, recall, f1 = map(score_text, thresholds.mean[thresholds.best])
        figures["threshold to use"] = f"{thresholds.threshold:g}"
        figures |= {"precision at it": precision, "recall at it": recall, "F1 at it": f1}
    return figures


def _advice(thresholds: ThresholdScores) -> str:
    if thresholds.threshold is None:
        return "No true object was found at any threshold, so there is none to recommend."
    return (
        f"The threshold {thresholds.threshold:g} gives the highest mean F1 on these pictures. "
        "Each class then scores:"
    )


def _add_thresholds(
    page: Page, out: Path, thresholds: ThresholdScores, label_names: Sequence[str]
) -> None:
    page.heading("Threshold")
    page.paragraph(_advice(thresholds))
    page.table(thresholds.rows_by_class(label_names))
    thresholds.plot(out / "thresholds.png", label_names)
    page.plot(out / "thresholds.png", "Precision, recall and F1 by threshold")
    page.threshold_tables(thresholds, label_names)
    page.paragraph(f"The rest of this page is at the threshold {THRESHOLDS[thresholds.best]:g}.")


def _plot_curves(out: Path, voc: VOCScores, label_names: Sequence[str]) -> list[Path]:
    for earlier in out.glob("precision_recall*.png"):
        remove_earlier_plot(earlier)
    ap, paths = voc.ap(False), []
    measured = np.flatnonzero(~np.isnan(ap))
    for page, start in enumerate(range(0, len(measured), _CURVES_PER_PLOT), 1):
        labels = measured[start : start + _CURVES_PER_PLOT]
        path = out / ("precision_recall.png" if page == 1 else f"precision_recall_{page}.png")
        with drawing(path, (7, 4.4), [label_names[label] for label in labels]) as axes:
            curves = [axes.plot(voc.recall[label], voc.precision[label])[0] for label in labels]
            # The figure comes first, since a legend drops a name that starts with an underscore.
            captions = [f"{ap[label]:.3f}  {axis_label(label_names[label])}" for label in labels]
            axes.figure.legend(curves, captions, title="AP, all points", loc="outside right upper")
            axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
            axes.set_title("Precision and recall at an IoU of 0.5")
            axes.grid(alpha=0.3)
        paths.append(path)
    return paths
