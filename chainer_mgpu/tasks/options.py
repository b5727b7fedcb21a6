"""The keywords of the calls, for editors. Each is a flag, whose help says what it means."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

PathLike = str | os.PathLike[str]


class DeviceOptions(TypedDict, total=False):
    devices: str | int | Sequence[int | str]
    batchsize: int
    out: PathLike


class ScoringOptions(DeviceOptions, total=False):
    workers: int


class TrainingOptions(DeviceOptions, total=False):
    model: str
    resume: PathLike
    seed: int
    iteration: int
    epoch: int
    lr: float
    step: Sequence[int]
    warmup: int
    val_interval: int
    log_interval: int
    workers: str | int
    shares: Sequence[float]
    micro_batch: int | Literal["auto"]
    mixed_precision: bool
    sync_batchnorm: bool
    overlap: bool
    replay: bool
    no_check: bool
    deterministic: bool
    mpi: bool
    train_split: str
    val_split: str
    size: int | str
    pretrained: PathLike
    freeze: int
    pixel_range: Sequence[float] | str
    network: str | Callable[..., Any]
    transform: str | Callable[..., Any]
    patience: int
    tensorboard: bool


class DetectorOptions(TrainingOptions, total=False):
    augment: Literal["full", "light", "none"]
    flip: Literal["horizontal", "vertical", "both", "none"]
    quarter_turns: bool
    tile: int
    default_boxes: Literal["fitted", "standard"]
    exif_boxes: Literal["auto", "upright", "stored"]


class ClassifierOptions(TrainingOptions, total=False):
    augment: Literal["full", "no-flip", "none"]
    optimizer: Literal["adam", "sgd"]
    balance: Literal["auto", "none", "sampling", "weights"]
