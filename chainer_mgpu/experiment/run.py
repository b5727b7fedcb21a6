"""One training run: what its flags mean for the updater, the iterators and the trainer."""

from __future__ import annotations

import argparse
import functools
import os
import random
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import chainer
import numpy as np
from chainer import training

from chainer_mgpu import mpi
from chainer_mgpu._cuda.tuning import choose_kernels
from chainer_mgpu._results import outputs
from chainer_mgpu._runtime import flag_types
from chainer_mgpu._runtime.files import make_folder
from chainer_mgpu._runtime.messages import tell, warn
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu._runtime.seeds import derive_seed
from chainer_mgpu.checkpoint import Checkpointer
from chainer_mgpu.data.base import Examples
from chainer_mgpu.data.prefetch.iterator import PrefetchIterator
from chainer_mgpu.errors import InputError
from chainer_mgpu.experiment.extensions import log_files
from chainer_mgpu.experiment.extensions.log import Log
from chainer_mgpu.experiment.extensions.models import Models
from chainer_mgpu.experiment.extensions.progress import Progress
from chainer_mgpu.experiment.extensions.settings import Settings
from chainer_mgpu.experiment.flags import remembering, shared
from chainer_mgpu.experiment.inventory import MOST_UNREADABLE, Inventory
from chainer_mgpu.experiment.schedule import Schedule
from chainer_mgpu.experiment.summary import describe_devices
from chainer_mgpu.parallel import StepTimes


def default_out(args: argparse.Namespace, data_name: str = "shapes") -> str:
    if args.data is not None:
        data = Path(args.data).resolve()
        data_name = data.stem if data.is_file() else data.name
    return str(Path("result", re.sub(r'[<>:"|?*]', "_", f"{data_name}-{args.model}")))


class Run:
    """Checks the flags, finds the devices, seeds the generators and sets the precision.

    Make it before the data and the model. It fills in ``args.out``, in which ``data_name`` stands
    for a missing ``--data``.

    Attributes:
        devices: This rank's Chainer devices.
        comm: The mpi4py communicator under ``--mpi``, else None.
        is_main: Whether this rank prints and writes results.
        updater_options: The keywords for ``ParallelUpdater`` or ``Replicas``.
        saved_settings: The ``settings.json`` of the run that this one goes on from, else empty.
            What a script works out from the data, which may have changed, should come from here.
        has_weights: Whether a checkpoint will replace the first weights, so that ``--pretrained``
            need not be loaded, or even exist any more.
    """

    def __init__(self, args: argparse.Namespace, data_name: str = "shapes") -> None:
        self.args = args
        self.comm = shared.join_ranks(args)
        self._ranks = Ranks(self.comm)
        self.is_main = self._ranks.rank == 0

        self.devices = shared.find_devices(args)
        if args.shares is not None and (len(args.shares) != len(self.devices) or 0 in args.shares):
            raise InputError(
                f"--shares needs one positive number for each of the {len(self.devices)} devices, "
                f"as in --shares {','.join('1' * len(self.devices))}."
            )
        self._defaulted = {"out"} if args.out is None else set()
        if all(flag is None for flag in (args.devices, args.gpu, args.gpu0)):
            self._defaulted.add("devices")
        if args.out is None:
            args.out = default_out(args, data_name)
        if Path(args.out).is_file():
            raise InputError(f"--out {args.out} is a file. Name a folder.")
        self._resumed = remembering.find_resumed(args)
        self.saved_settings = outputs.settings_if_any(self._resumed) if self._resumed else {}
        # Ranks start again from zero if their first save was cut short.
        self.has_weights = self._resumed is not None and self._ranks.size == 1
        source = getattr(args, "pretrained", None)
        pretrained = outputs.folder_of(source) if source and remembering.is_a_path(source) else None
        self._inventory = Inventory(self._resumed, pretrained)
        self._n_validation = 0

        self.updater_options = {
            "devices": self.devices,
            "workers": args.workers.replicas,
            "shares": args.shares,
            "micro_batch": args.micro_batch,
            "sync_batchnorm": "auto" if args.sync_batchnorm is None else args.sync_batchnorm,
            "overlap": args.overlap,
            "replay": "auto" if args.replay is None else args.replay,
            "check": not getattr(args, "no_check", False),
            "comm": self.comm,
        }
        random.seed(args.seed)
        np.random.seed(args.seed)
        if getattr(args, "deterministic", None) is None:  # a resumed run keeps its own choice
            is_new = not self.saved_settings
            args.deterministic = bool(self.saved_settings.get("deterministic", is_new))
        choose_kernels(args.deterministic)
        if args.mixed_precision:
            chainer.global_config.dtype = chainer.mixed16
            if any(device.xp is np for device in self.devices):
                warn("--mixed-precision is for GPUs. On the CPU it is slower than float32.", 2)

    @functools.cached_property
    def batchsize(self) -> int:
        """This rank's part of ``--batchsize``, whose default may have waited for the devices."""
        return shared.share_of_batch(self.args.batchsize, self.comm)

    def generate_data(self, write: Callable[[Path], object], what: str) -> Path:
        """Has ``write`` fill a folder inside ``--out``, once, and says that ``what`` is used."""
        folder = outputs.generate_once(Path(self.args.out), write)
        tell(f"No --data was given, so this run uses {what}, generated in {folder}.")
        return folder

    def track_data(self, train: Any, val: Any) -> tuple[Any, Any]:
        """Lists the examples of two data sets that have just been opened, and returns those to use.

        A resumed run then says what has changed, keeps each example in its split, and stays exact
        after pictures were renamed or have gone bad. No picture that was trained on validates.
        """
        data = self.args.data or Path(self.args.out, outputs.GENERATED_DATA)
        self._settle_pixel_range(train, val)
        return self._inventory.track(data, train, val)

    def _settle_pixel_range(self, train: Any, val: Any) -> None:
        """A range that the data chose is saved with the run, and then holds."""
        if getattr(train, "has_chosen_range", False):
            chosen = (
                self.saved_settings.get("pixel_range") if self.saved_settings else train.pixel_range
            )
            self.args.pixel_range = train.pixel_range = val.pixel_range = chosen

    def train_iterator(
        self, dataset: Examples, balance: Sequence[int] | None = None
    ) -> PrefetchIterator:
        """A shuffled ``PrefetchIterator`` over this rank's part of ``dataset``."""
        n_ranks = self._ranks.size
        if len(dataset) < n_ranks:
            raise InputError(
                f"The training set has {len(dataset)} examples, and needs {n_ranks} or more."
            )
        seed = self.args.seed
        if self.comm is not None:
            dataset = mpi.split_dataset(dataset, self.comm, shuffle=True, seed=seed)
            if balance is not None:
                labels = mpi.split_dataset(balance, self.comm, shuffle=True, seed=seed)
                balance = [labels[i] for i in range(len(labels))]
            seed = derive_seed(seed, self._ranks.rank)
        return PrefetchIterator(
            dataset, self.batchsize, seed=seed, balance=balance, **self._loading_options()
        )

    def val_iterator(self, dataset: Examples, relative_size: float = 1) -> PrefetchIterator:
        """One pass, in order, over this rank's part of ``dataset``.

        If an example is ``relative_size`` times as large as one in training, batches are smaller.
        """
        self._n_validation = len(dataset)
        if self.comm is not None:
            dataset = mpi.split_dataset(dataset, self.comm)
        batchsize = self.batchsize
        if isinstance(self.args.micro_batch, int):  # what does not fit in training may not here
            batchsize = min(batchsize, self.args.micro_batch * len(self.devices))
        if relative_size > 1:
            batchsize = max(int(batchsize / relative_size), len(self.devices))
        return PrefetchIterator(
            dataset, batchsize, repeat=False, shuffle=False, **self._loading_options()
        )

    def _loading_options(self) -> dict[str, Any]:
        return {"n_workers": self.args.workers.loaders, "skip_unreadable": MOST_UNREADABLE}

    def setup_optimizer(self, optimizer: chainer.Optimizer, model: chainer.Link) -> None:
        """``optimizer.setup(model)``, with float32 updates and loss scaling in mixed precision."""
        optimizer.setup(model)
        if self.args.mixed_precision:
            optimizer.use_fp32_update()
            optimizer.loss_scaling()

    def make_trainer(self, updater: training.Updater, schedule: Schedule) -> training.Trainer:
        """A trainer that writes to ``--out`` and follows ``schedule``: its end and its rate."""
        optimizer = updater.get_optimizer("main")
        rate = "lr" if hasattr(optimizer.hyperparam, "lr") else "alpha"

        # A hook runs just before the update, so no restored or stale rate is ever applied.
        def set_learning_rate(optimizer: chainer.Optimizer) -> None:
            setattr(optimizer.hyperparam, rate, schedule.lr_at(updater.iteration))

        optimizer.add_hook(set_learning_rate, name="set_learning_rate", timing="pre")
        self._schedule = schedule
        return training.Trainer(updater, schedule.is_finished, out=self.args.out)

    def add_reports(
        self,
        trainer: training.Trainer,
        link: chainer.Link,
        *,
        columns: Sequence[str],
        plots: Mapping[str, Sequence[str]],
        best: str,
        summary: Mapping[str, str],
        settings: Mapping[str, Any] | None = None,
        unit: str = "images",
        patience: int = 0,
        tensorboard: bool = False,
    ) -> None:
        """Adds the extensions that print, and that fill the output folder.

        Args:
            trainer: From :meth:`make_trainer`.
            link: What ``model.npz`` and ``best_model.npz`` hold.
            columns: The reported values to print after epoch, iteration and lr.
            plots: The values that each picture shows, by file name.
            best: The validation value whose highest marks the best model.
            summary: Lines to print before training, by title, such as ``"data"``.
            settings: What ``settings.json`` holds beside the flags, such as ``label_names``.
            unit: What an example is called.
            patience: Validations without a higher ``best`` that end the run. 0 is no limit.
            tensorboard: Whether to write the log for TensorBoard too.
        """
        args, schedule = self.args, self._schedule
        self._models = models = Models(
            link,
            best,
            schedule,
            validation=self._inventory.validation or f"{self._n_validation} examples",
            patience=patience,
            writes=self.is_main,
        )
        if patience:
            trainer.stop_trigger = models.is_finished
        saved = Settings(
            {**self._flags_in_effect(), **(settings or {})},
            remembering.sources_of(args),
            defaulted=self._defaulted,
            resumed=self._resumed,
            inventory=self._inventory,
            is_finished=models.is_finished,
            writes=self.is_main,
        )
        if args.resume is None or self._resumed == outputs.folder_of(args.resume):
            saved.refuse_other_shapes(self.saved_settings, args.out)
        self._log = Log(schedule, plots if self.is_main else {}, self._log_files(tensorboard))

        def introduce() -> str:
            where = describe_devices(args, self.devices, self.batchsize, self._ranks.size)
            lines = {**summary, **where, "schedule": str(schedule), "out": args.out}
            self._first_iteration = trainer.updater.iteration
            if self._first_iteration and not models.is_finished(trainer):
                rate = saved.describe_rate(schedule, self._first_iteration)
                lines["resuming"] = f"from iteration {self._first_iteration}, at {rate}"
            if saved.changes():
                lines["changed"] = ", ".join(saved.changes().values())
            if self._inventory.changes:
                lines["new data"] = "; ".join(self._inventory.changes)
            return "\n".join(f"{title:<11}{text}" for title, text in lines.items())

        trainer.extend(saved)
        trainer.extend(self._log)
        trainer.extend(models)
        trainer.extend(
            Progress(
                columns, schedule.iteration, args.batchsize, unit, introduce, models.is_finished
            )
        )
        if self.is_main:
            trainer.extend(StepTimes())

    def _log_files(self, tensorboard: bool) -> list[log_files.LogFile]:
        out = Path(self.args.out)
        files: list[log_files.LogFile] = []
        if self.is_main:
            files += [log_files.JsonLog(out / outputs.LOG), log_files.CsvLog(out / "log.csv")]
        if self.is_main and tensorboard:
            from chainer_mgpu.experiment.extensions.tensorboard_log import (
                TensorBoardLog,  # slow to import
            )

            files.append(TensorBoardLog(out / "tensorboard"))
        return files

    def _flags_in_effect(self) -> dict[str, Any]:
        settings = {k: v for k, v in vars(self.args).items() if k not in ("gpu", "gpu0", "gpu1")}
        for name, action in remembering.sources_of(self.args).actions.items():
            value: Any = settings.get(name)
            is_input = action.type is flag_types.path and name not in ("out", "resume")
            if is_input and remembering.is_a_path(value) and os.path.exists(value):
                settings[name] = str(Path(value).resolve())  # for a --resume from another folder
        data, loaders, schedule = self.args.data, self.args.workers.loaders, self._schedule
        settings.update(
            data=str(Path(data).resolve()) if data and Path(data).exists() else data,
            devices=[str(device) for device in self.devices],
            workers=[self.updater_options["workers"], "auto" if loaders is None else loaders],
            iteration=schedule.iteration,
            step=schedule.step,
            warmup=schedule.warmup,
            pace=schedule.pace,
        )
        return settings

    def add_checkpointer(self, trainer: training.Trainer) -> None:
        """Saves the run as it goes, and resumes it from ``--out`` or ``--resume``."""
        checkpointer = Checkpointer(comm=self.comm)
        checkpointer.maybe_load(
            trainer, source=self.args.resume, script_wins=["lr"], data_may_change=True
        )
        trainer.extend(checkpointer)

    def train(self, trainer: training.Trainer) -> None:
        """Runs the trainer and says where the results are."""
        out = make_folder(self.args.out)
        trainer.run(show_loop_exception_msg=False)
        self._models.finish(trainer)
        self._log.finish(trainer)
        iteration = trainer.updater.iteration
        if self._models.is_out_of_patience and iteration < self._schedule.iteration:
            tell(
                f"\nStopped early at iteration {iteration}, as {self._models.key} no longer rises. "
                "To go on, raise --patience."
            )
        elif iteration > self._first_iteration:  # if not, the checkpointer has said so
            length = "--iteration" if self.args.epoch is None else "--epoch"
            tell(
                f"\nFinished at iteration {iteration}. To go on, raise {length}. "
                "To start afresh, pass another --out."
            )
        tell(f"The model is {out / outputs.MODEL}.")
        if best := self._models.best_written:
            tell(
                f"The highest {best['key']} was {best['score']:.4g}, at iteration "
                f"{best['iteration']}: {out / outputs.BEST_MODEL}."
            )
