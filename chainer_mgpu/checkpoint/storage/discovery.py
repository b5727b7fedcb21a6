"""Choose the file that a run continues from."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from chainer_mgpu._runtime import files
from chainer_mgpu._runtime.messages import join_few, warn
from chainer_mgpu._runtime.ranks import Ranks
from chainer_mgpu.checkpoint.storage import archive
from chainer_mgpu.checkpoint.storage.archive import Damaged, Saved
from chainer_mgpu.checkpoint.storage.folder import FileName, Folder, list_checkpoints
from chainer_mgpu.errors import InputError


@dataclass
class Choice:
    """What to load, the ``source`` that the run descends from, and own files to set aside."""

    saved: Saved | None = None
    origin: dict[str, str] | None = None
    unused: list[int] = field(default_factory=list)


def choose(folder: Folder, source: Path | None, ranks: Ranks) -> Choice:
    if source is None or source.resolve() == folder.path.resolve():
        return _choose_own(folder, ranks)
    name = FileName.parse(source.name)
    if name is not None and name.n_ranks == ranks.size:
        source = source.with_name(str(name._replace(rank=ranks.rank)))
    # Repeating a command must not throw away the work since. The source may have been rewritten
    # or deleted, which leaves its place to compare, or moved, which leaves its content.
    place = _place(source, folder)
    if choice := _continue_own(folder, source, place, ranks):
        return choice
    saved = read_source(source, folder.name, ranks)
    content = {"content": ranks.together("a resume", lambda: archive.fingerprint(saved.path))}
    if choice := _continue_own(folder, source, content, ranks):
        return choice

    if saved.header is not None and saved.header["ranks"] != ranks.size:
        raise InputError(
            f"{saved.path} is of a run on {saved.header['ranks']} MPI rank(s), and this run has "
            f"{ranks.size}. Start it on {saved.header['ranks']}, or take the weights alone with "
            "load_weights."
        )
    unused = folder.iterations()
    if saved.header is not None and saved.path.resolve().parent == folder.path.resolve():
        unused = [iteration for iteration in unused if iteration > saved.header["iteration"]]
    return Choice(saved, place | content, unused)


def read_source(path: Path, name: str | None = None, ranks: Ranks | None = None) -> Saved:
    """Read a file, or the newest whole checkpoint in a folder."""
    if not path.is_dir():
        return (ranks or Ranks()).together("a resume", lambda: archive.read(path))
    found = list_checkpoints(path)
    names = sorted({entry.name for entry in found})
    if not found:
        raise InputError(f"{path} holds no checkpoint. Name a checkpoint or .npz file.")
    if name not in names:
        if len(names) > 1:
            raise InputError(f"{path} holds checkpoints of {join_few(names)}. Name one file.")
        name = names[0]
    assert name is not None
    if ranks is None:  # any rank's file has the weights
        folder = Folder(path, name, *found[-1][2:])
    else:
        folder = Folder(path, name, ranks.rank, ranks.size)
        ranks.together("a resume", folder.check_rank_count)
    saved = _newest_whole(folder, ranks or Ranks())
    if saved is None:
        raise InputError(f"{path} holds no whole checkpoint. Name a checkpoint or .npz file.")
    return saved


def _choose_own(folder: Folder, ranks: Ranks) -> Choice:
    ranks.together("a resume", folder.check_rank_count)
    saved = _newest_whole(folder, ranks)
    if saved is None:
        return Choice(unused=folder.iterations())
    assert saved.header is not None
    unused = [i for i in folder.iterations() if i > saved.header["iteration"]]
    return Choice(saved, saved.header["origin"], unused)


def _newest_whole(folder: Folder, ranks: Ranks) -> Saved | None:
    """The newest iteration that every rank has whole, or None if nothing was ever saved."""
    held = ranks.gather("a resume", set(ranks.together("a resume", folder.iterations)))
    everything = set.union(*held)
    if not everything:
        return None
    problems: list[str] = []
    for iteration in sorted(everything, reverse=True):
        lacking = [str(rank) for rank, own in enumerate(held) if iteration not in own]
        if lacking:
            problems.append(f"Iteration {iteration} is missing on rank {join_few(lacking)}.")
            continue
        saved = ranks.together("a resume", lambda: _read_own(folder, iteration))  # noqa: B023
        damage = ranks.gather("a resume", saved if isinstance(saved, str) else None)
        if not any(damage):
            assert isinstance(saved, Saved)
            if problems and ranks.rank == 0:
                warn(f"{' '.join(problems)} Using the checkpoint of iteration {iteration}.")
            return saved
        problems.extend(filter(None, damage))

    begun = {*folder.iterations(), *folder.iterations(files.PARTIAL_SUFFIX)}
    first_save_was_cut = len(everything) == 1 and not set.intersection(*held)
    if all(ranks.gather("a resume", first_save_was_cut and begun == everything)):
        if ranks.rank == 0:
            warn(f"The run in {folder.path} ended during its first save, so it starts again.")
        return None
    raise InputError(
        f"No checkpoint in {folder.path} is whole. {' '.join(problems[:4])} Restore a copy, or "
        f"delete the {folder.name}_iter_*.ckpt files to start from zero."
    )


def _read_own(folder: Folder, iteration: int) -> Saved | str:
    """The file's content, or what is wrong with it."""
    try:
        saved = files.patiently(
            lambda: archive.read(folder.file(iteration)), files.patience_to_read
        )
    except Damaged as error:
        return str(error)
    assert saved.header is not None
    if faults := folder.find_not_finite(saved.values):
        return f"{saved.path} is of a diverged run: {faults[0]} is not finite."
    if saved.header["iteration"] != iteration:
        return f"{saved.path} was renamed: it holds iteration {saved.header['iteration']}."
    return saved


def _place(source: Path, folder: Folder) -> dict[str, str]:
    place = {"path": str(source.resolve())}
    with contextlib.suppress(ValueError):  # on another drive
        place["relative"] = Path(os.path.relpath(place["path"], folder.path.resolve())).as_posix()
    return place


def _continue_own(
    folder: Folder, source: Path, marks: dict[str, str], ranks: Ranks
) -> Choice | None:
    """The folder's own newest checkpoint, if its origin has any of the source's marks."""
    origin = ranks.together("a resume", lambda: _origin(folder))
    if not any(
        ranks.gather("a resume", any(origin.get(key) == mark for key, mark in marks.items()))
    ):
        return None
    choice = _choose_own(folder, ranks)
    if choice.saved is None:
        return None
    ranks.note(f"The checkpoints in {folder.path} continue {source}, so the newest is used.")
    return choice


def _origin(folder: Folder) -> dict[str, str]:
    for iteration in reversed(folder.iterations()):
        with contextlib.suppress(Damaged):
            return archive.read_header(folder.file(iteration))["origin"] or {}
    return {}
