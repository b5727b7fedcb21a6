"""Open the checkpoints that 0.2.0's ``--per-device`` wrote, one for each process."""

from __future__ import annotations

import contextlib

from chainer_mgpu._runtime.messages import note
from chainer_mgpu.checkpoint.storage import archive
from chainer_mgpu.checkpoint.storage.folder import FileName, Folder, list_checkpoints
from chainer_mgpu.launch.resuming.records import Place


def keep_the_first(place: Place) -> None:
    """The first process held the run's weights and position. The old files move to a subfolder."""
    old = [own for own in list_checkpoints(place.folder) if own.name == place.name]
    old = [own for own in old if own.n_ranks > 1]
    if not old:
        return
    place.check_free()
    folder = Folder(place.folder, place.name)
    for name in (own for own in old if own.rank == 0):
        with contextlib.suppress(archive.Damaged):
            saved = archive.read(place.folder / str(name))
            if saved.header is not None:
                saved.header["ranks"] = 1
                saved.path = place.folder / str(FileName(place.name, name.iteration))
                folder.write(saved)
    if folder.iterations():
        aside = place.set_aside([place.folder / str(name) for name in old])
        note(f"The script now runs once. The checkpoints of its earlier processes are in {aside}.")
