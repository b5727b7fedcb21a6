"""Formats that are not read, each known well enough to name it and a way to convert it."""

from __future__ import annotations

import collections
import posixpath
import re

from chainer_mgpu.data.files.images import VIDEOS
from chainer_mgpu.data.files.tree import Tree, extension
from chainer_mgpu.errors import InputError

TO_FRAMES = "Save its frames as pictures, as with: ffmpeg -i VIDEO -vf fps=2 frames/%06d.jpg"
_FILES_TRIED = 5  # of each kind in a folder, as some may be empty
_NUMBER = r"[ \t]+-?[\d.]+(?:e[-+]?\d+)?"
_DATUMARO = (
    "Convert it to COCO with Datumaro: datum convert -i FOLDER -if {} -f coco_instances -o OUT "
    "-- --save-media"
)
_ROBOFLOW = "Export the data again as COCO, or upload it to Roboflow, which converts it."
# The extensions, the start of such a file, the format's name and the way out.
_KNOWN = [
    (".txt", rf"\A\s*[a-z_]\S*({_NUMBER}){{14,15}}\s*$", "a KITTI label file",
     _DATUMARO.format("kitti_detection")),
    (".txt", rf"\A(imagesource:|\s*-?[\d.]+({_NUMBER}){{7}}[ \t]+[a-z_])", "a DOTA label file",
     _DATUMARO.format("dota")),
    (".json", r'(?s)\A\s*\[.*"coordinates"', "CreateML JSON", _ROBOFLOW),
    (".json .csv", r'"_via_|shape_attributes', "a VIA (VGG Image Annotator) file",
     "Export it from VIA as COCO, or upload it to Roboflow, which converts it."),
    (".json .csv", r'"(rectanglelabels|polygonlabels|from_name)"', "Label Studio's own export",
     "Export the project again as COCO, YOLO or Pascal VOC, with its pictures."),
    (".json", r'(?s)"assets?"\s*:\s*\{.*"regions"', "VoTT's own JSON",
     "Export the project again as Pascal VOC or CSV."),
    (".tfrecord .tfrecords .record .tfrec", "", "a TFRecord file",
     _DATUMARO.format("tf_detection_api")),
    (" ".join(VIDEOS), "", "a video", TO_FRAMES),
]  # fmt: skip


def refuse_known(tree: Tree, files: list[str]) -> None:
    """If one of ``files`` is in such a format, make that the only error."""
    alike = collections.defaultdict(list)
    for path in files:
        alike[posixpath.dirname(path), extension(path)].append(path)
    sample = [path for paths in alike.values() for path in paths[:_FILES_TRIED]]
    for extensions, start, name, remedy in _KNOWN:
        for path in sample:
            if extension(path) in extensions.split() and re.search(start, tree.head(path), re.M):
                tree.problems.errors.clear()
                raise InputError(f"{tree.show(path)}: is {name}, which is not read. {remedy}")
