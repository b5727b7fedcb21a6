"""Weights for a detector: to start training from, or as a training run left them."""

from __future__ import annotations

import http.client
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chainer.dataset import get_dataset_root
from chainercv.datasets import voc_bbox_label_names
from chainercv.links.model.ssd import SSD, VGG16
from chainercv.utils import download_model

from chainer_mgpu import pretrained
from chainer_mgpu._results import trained
from chainer_mgpu.checkpoint.storage.discovery import read_source
from chainer_mgpu.detection.fpn.network import FPN, Pyramid, fold_batchnorm
from chainer_mgpu.detection.ssd.networks import ResNet18Extractor
from chainer_mgpu.detection.ssd.vgg import load_vgg16
from chainer_mgpu.errors import InputError
from chainer_mgpu.pretrained.weights import download

_VGG16_REPOSITORY = "timm/vgg16.tv_in1k"


def load_pretrained(
    model: Any, source: str | os.PathLike[str], label_names: Sequence[str] | None = None
) -> list[str]:
    """Load the weights to start training from, on the CPU.

    Args:
        model: From ``build_model``.
        source: For the backbone alone: ``"imagenet"``, a ``.safetensors`` file, or ChainerCV's
            ``.npz`` of VGG16. For the whole network: ``"voc0712"``, or the folder, ``.npz`` or
            checkpoint of an earlier run.
        label_names: The classes to learn. A source that is known to have other classes keeps
            none of its class layers, even if their number is the same.

    Returns:
        The class layers of a whole network that were reset, such as ``"multibox/conf/0"``.
    """
    extractor = model.extractor
    has_resnet = isinstance(extractor, ResNet18Extractor | Pyramid)
    if has_resnet and (source == "imagenet" or _is_torch(source)):
        _load_resnet(extractor, None if source == "imagenet" else source)
        return []
    if source in ("imagenet", "voc0712") or _is_torch(source):
        if not isinstance(extractor, VGG16):
            raise InputError(
                f"--pretrained {source}: this --model has no such weights. Use --model ssd300, "
                "--pretrained none, or the --out folder of an earlier run."
            )
        if source != "voc0712":
            _load_backbone(model, source)
            return []
        path = _download_voc0712(model)
    else:
        path = trained.find_pretrained(source, "imagenet, voc0712")

    if isinstance(extractor, VGG16):
        arrays = read_source(path).values
        if not any("multibox/" in key for key in arrays):
            load_vgg16(model, arrays, path)
            return []
    if source == "voc0712":
        reset = label_names is not None and tuple(label_names) != voc_bbox_label_names
    else:
        reset = trained.has_other_classes(path, label_names)
    if isinstance(model, FPN):
        class_layers = ["head/classes"]
    else:
        class_layers = [f"multibox/conf/{i}" for i in range(len(model.multibox.conf))]
    return trained.fine_tune(model, path, class_layers, reset)


def _load_resnet(extractor: Any, path: str | os.PathLike[str] | None) -> None:
    whole = type(extractor.resnet)(None)
    if isinstance(extractor, Pyramid):
        whole.repository = extractor.resnet.repository
    pretrained.load_imagenet(whole, path)
    if isinstance(extractor, Pyramid):
        fold_batchnorm(whole)
    extractor.resnet.copyparams(whole)


def _is_torch(source: str | os.PathLike[str]) -> bool:
    return Path(source).suffix.lower() == ".safetensors"


def _load_backbone(model: SSD, source: str | os.PathLike[str]) -> None:
    """ChainerCV's own VGG16 is used if it is on this machine; its host may be gone."""
    if source == "imagenet":
        name = model._models["imagenet"]["url"].rpartition("/")[2]
        cached = Path(get_dataset_root(), "pfnet", "chainercv", "models", name)
        if cached.is_file():
            load_vgg16(model, read_source(cached).values, cached)
            return
        source = download(_VGG16_REPOSITORY)
    load_vgg16(model, pretrained.read_safetensors(source), source)


def _download_voc0712(model: SSD) -> Path:
    url = model._models["voc0712"]["url"]
    try:
        return Path(download_model(url))
    except (OSError, http.client.HTTPException) as error:
        raise InputError(
            f"The voc0712 weights could not be downloaded ({error}). Fetch {url} by hand and pass "
            "it as --pretrained FILE, or use --pretrained imagenet."
        ) from error
