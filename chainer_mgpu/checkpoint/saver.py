"""Decide what a save contains and which files stay, and hand it to the writer."""

from __future__ import annotations

import datetime
import math
import time
from typing import Any

import chainer

import chainer_mgpu
from chainer_mgpu._runtime import files
from chainer_mgpu._runtime.messages import note, warn
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.checkpoint.state.finite import diverged
from chainer_mgpu.checkpoint.state.trainer import TrainerState
from chainer_mgpu.checkpoint.storage.archive import Best, Header, Saved, Unfinished
from chainer_mgpu.checkpoint.storage.folder import Folder
from chainer_mgpu.checkpoint.storage.values import to_host
from chainer_mgpu.checkpoint.storage.writer import Writer


class Saver:
    """Every rank must call :meth:`save` and :meth:`flush` at the same steps."""

    def __init__(
        self, folder: Folder, ranks: Ranks, keep: int | None, best: tuple[str, str] | None
    ) -> None:
        self.writer = Writer()
        self.origin: dict[str, str] | None = None
        self.saved_at = time.monotonic()
        self.last_iteration: int | None = None
        self._folder = folder
        self._ranks = ranks
        self._keep = keep
        self._metric = best
        self._best: Best | None = None
        self._protected: set[int] = set()

    def continue_from(self, header: Header) -> None:
        """Take over from a checkpoint in this folder."""
        self.last_iteration = header["iteration"]
        best = header["best"]
        if best is not None and self._metric in (None, (best["key"], best["mode"])):
            self._best = best
        self._protected = self._needed()

    def forget_best(self) -> None:
        """Scores from before do not compare with those to come."""
        if self._best is not None:
            self._ranks.note(
                f"The validation set has changed, so the best {self._best['key']} so far, "
                f"{self._best['value']:.4g}, no longer counts."
            )
            if self._best["iteration"] in self._folder.iterations()[:-1]:  # or it would be pruned
                self._ranks.note(
                    f"It is now in {self._folder.set_aside([self._best['iteration']])}."
                )
        self._best = None

    def _needed(self) -> set[int]:
        best = None if self._best is None else self._best["iteration"]
        return {iteration for iteration in (self.last_iteration, best) if iteration is not None}

    def new_best(self, observation: dict[str, Any]) -> float | None:
        """The metric's value in this step, if it is the best so far."""
        if self._metric is None or self._metric[0] not in observation:
            return None
        key, mode = self._metric
        value = float(to_host(chainer.as_array(observation[key])))
        sign = 1 if mode == "max" else -1
        is_better = self._best is None or sign * value > sign * self._best["value"]
        return value if is_better and not math.isnan(value) else None

    def save(
        self,
        state: TrainerState,
        stop_trigger: dict[str, Any],
        finished: bool,
        best: float | None,
        unfinished: Unfinished | None = None,
    ) -> None:
        # Waiting first keeps one copy in memory, and proves that all ranks have the last file.
        self._ranks.together("a save", self.writer.wait)
        iteration = int(state.updater.iteration)
        path = self._folder.file(iteration)
        if self._ranks.size > 1 and self.last_iteration is None:
            self._ranks.together("a save", lambda: self._announce(iteration))
        common = self._protected if self._ranks.size > 1 else set()
        self.last_iteration, self.saved_at = iteration, time.monotonic()
        if best is not None and self._metric is not None:
            key, mode = self._metric
            self._best = {"key": key, "mode": mode, "value": best, "iteration": iteration}
        self._protected = self._needed()
        protected = self._protected | common
        header: Header = {
            "iteration": iteration,
            "epoch": float(getattr(state.updater, "epoch_detail", 0)),
            "finished": finished,
            "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            "ranks": self._ranks.size,
            "best": self._best,
            "origin": self.origin,
            "written_by": chainer_mgpu.__version__,
        }
        values, extras = state.capture(stop_trigger)
        if unfinished is not None:
            extras["unfinished"] = unfinished
        saved = Saved(path, values, header, extras)
        keep = self._keep if unfinished is None else None  # a whole step must stay beside it

        def write() -> None:
            if faults := self._folder.find_not_finite(values):
                raise diverged(iteration, faults)
            self._folder.write(saved)
            self._folder.prune(keep, protected)

        self.writer.start(write)

    def withdraw(self, iteration: int) -> None:
        """Set a checkpoint aside whose weights, although finite, give a loss that is not."""
        if iteration in self._folder.iterations():
            aside = self._folder.set_aside([iteration])
            note(
                f"No step can follow the checkpoint of iteration {iteration}. It is now in {aside}."
            )

    def say_where_to_go_on(self) -> None:
        """After a divergence."""
        found = self._folder.iterations()
        if not found:
            note("No checkpoint is from before the divergence, so the next start is from zero.")
            return
        text = f"The next start goes on from {self._folder.file(found[-1])}."
        if len(found) > 1:
            text += f" If a lower rate fails there too, resume from {self._folder.file(found[0])}."
        note(text)

    def _announce(self, iteration: int) -> None:
        """Leave a trace, so that a first save that was cut short differs from a lost disk."""
        path = files.partial_path(self._folder.file(iteration))
        try:
            path.touch()
        except OSError as error:
            raise self._folder.write_error(path, error) from error

    def flush(self) -> None:
        self._ranks.together("a save", self.writer.wait)
        if self._ranks.size > 1:  # all have the newest file now, so the one before can go
            self._folder.prune(self._keep, self._protected)

    def check_metric(self) -> None:
        if self._metric is not None and self._best is None:
            warn(
                f'"{self._metric[0]}" was never reported, so no best checkpoint was kept. '
                "Give best= a key that appears in the log."
            )
