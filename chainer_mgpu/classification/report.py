"""A classifier's evaluation as a table, as JSON, as plots and as one page."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from chainer_mgpu._drawing.tables import score_text
from chainer_mgpu._runtime.files import write_json
from chainer_mgpu._scoring.page import REPORT, Page, remove_earlier_plot, shrink
from chainer_mgpu._scoring.sharing import describe_scoring, picture_namer
from chainer_mgpu._scoring.thresholds import THRESHOLDS, ThresholdScores
from chainer_mgpu.classification.metrics import Scores, log_softmax
from chainer_mgpu.classification.plots import plot_confusion, plot_roc

_WORST_PICTURES = 30
_SIDE = 224  # pixels


def write_report(
    out: Path,
    scores: Scores,
    label_names: Sequence[str],
    dataset: Any,
    about: Mapping[str, Any] | None = None,
) -> str:
    """Write ``report.html``, ``metrics.json`` and the plots into ``out``, and return a table.

    Args:
        out: A folder that exists.
        scores: From ``ClassificationEvaluator.scores``.
        label_names: The model's classes.
        dataset: The ``ClassificationDataset`` that was scored.
        about: What the page and the JSON say first, such as the model and the data.
    """
    name_of, about = picture_namer(dataset, about), describe_scoring(about, dataset)
    probabilities = np.exp(log_softmax(scores.logits))
    rows, labels = np.nonzero(probabilities >= THRESHOLDS[0])
    is_right = scores.labels[rows] == labels
    thresholds = ThresholdScores(labels, probabilities[rows, labels], is_right, scores.support)
    mistakes = []
    for i in np.flatnonzero(scores.labels != scores.predicted).tolist():
        true, found = label_names[scores.labels[i]], label_names[scores.predicted[i]]
        mistakes.append({"path": name_of(i), "class": true, "predicted": found})
    metrics = {**about, **scores.as_dict(label_names), "mistakes": mistakes}
    write_json(out / "metrics.json", {**metrics, "thresholds": thresholds.as_dict(label_names)})
    plot_confusion(out / "confusion.png", scores, label_names)
    thresholds.plot(out / "thresholds.png", label_names)

    page = Page("Evaluation of a classifier", {**about, "pictures": len(scores.labels)})
    page.figures({name.replace("_", " "): score_text(x) for name, x in scores.overall().items()})
    page.heading("Classes")
    page.table(scores.rows(label_names))
    page.heading("Thresholds")
    page.paragraph(
        "Above, a picture gets its likeliest class. Here it gets every class whose probability "
        "reaches the threshold. Lower the threshold of a class that must not be missed."
    )
    table = scores.as_table(label_names)
    page.plot(out / "thresholds.png", "Precision, recall and F1 by threshold")
    remove_earlier_plot(out / "roc.png")
    if scores.has_roc:
        plot_roc(out / "roc.png", scores, label_names)
        page.plot(out / "roc.png", "The ROC curve")
        for row, name in enumerate(label_names):
            if (own := thresholds.own_threshold(row)) is not None:
                advice = f"The F1 of {name} is highest at a probability threshold of {own:g}."
                page.paragraph(advice)
                table += f"\n{advice}"
    page.threshold_tables(thresholds, label_names)
    page.confusion(scores.labels, scores.predicted, label_names)
    _add_worst_pictures(page, scores, probabilities, label_names, dataset, name_of)
    page.save(out / REPORT)
    return table


def _add_worst_pictures(
    page: Page,
    scores: Scores,
    probabilities: np.ndarray,
    label_names: Sequence[str],
    dataset: Any,
    name_of: Callable[[int], str],
) -> None:
    wrong = np.flatnonzero(scores.labels != scores.predicted)
    page.heading("Worst pictures")
    page.paragraph(
        f"{len(wrong)} of {len(scores.labels)} pictures got the wrong class. Those whose own class "
        "got the lowest probability come first. Some may be in the wrong folder."
    )
    of_truth, entries = probabilities[wrong, scores.labels[wrong]], []
    for i in wrong[np.argsort(of_truth, kind="stable")[:_WORST_PICTURES]]:
        true, found = scores.labels[i], scores.predicted[i]
        caption = [
            f"Truth: {label_names[true]} ({probabilities[i, true]:.2f})",
            f"Prediction: {label_names[found]} ({probabilities[i, found]:.2f})",
            name_of(i),
        ]
        entries.append(({"": shrink(dataset.read_pixels(i), _SIDE)}, caption))
    page.gallery(entries)
