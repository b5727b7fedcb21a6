"""What ``--data`` names: a folder, or Pascal VOC through ChainerCV's download."""

from __future__ import annotations

import http.client
import os
import tarfile
from pathlib import Path
from typing import Any

import chainer
from chainercv.datasets.voc import voc_utils

from chainer_mgpu.data.detection import DetectionDataset
from chainer_mgpu.data.detection import add_exif_flag as add_exif_flag
from chainer_mgpu.data.files.depth import PixelRange
from chainer_mgpu.data.selection import select
from chainer_mgpu.errors import InputError

# The published protocol trains on both years' trainval and evaluates on 2007's test.
_VOC_SPLITS = {
    "train": [("2007", "trainval"), ("2012", "trainval")],
    "trainval": [("2007", "trainval"), ("2012", "trainval")],
    "val": [("2007", "test")],
    "test": [("2007", "test")],
}


def open_split(
    data: str | os.PathLike[str],
    split: str | None,
    exif_boxes: str = "auto",
    pixel_range: PixelRange | None = None,
) -> Any:
    """Open one split of a detection folder. ``"voc"`` is VOC07+12; write ``./voc`` for a folder."""
    if data != "voc":
        return DetectionDataset(data, split, exif_boxes=exif_boxes, pixel_range=pixel_range)
    if Path(data).exists():
        raise InputError(
            "--data voc means the Pascal VOC download, but there is also a folder of that name "
            "here. Write --data ./voc for the folder, or run the command from another place."
        )
    if split is None or split not in _VOC_SPLITS:
        raise InputError(f"--data voc has no split {split!r}. Use trainval or test.")
    return select(
        [DetectionDataset(_download_voc(year, part), part) for year, part in _VOC_SPLITS[split]]
    )


def _download_voc(year: str, split: str) -> str:
    try:
        return voc_utils.get_voc(year, split)
    except (OSError, http.client.HTTPException, tarfile.TarError) as error:
        folder = Path(chainer.dataset.get_dataset_root(), voc_utils.root)
        raise InputError(
            f"--data voc: VOC{year} could not be downloaded ({error}). Fetch "
            f"{', '.join(voc_utils.urls.values())} by hand, or from a mirror, and unpack them in "
            f"{folder}, so that it holds VOCdevkit."
        ) from error
