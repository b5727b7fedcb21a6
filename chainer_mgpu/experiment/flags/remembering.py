"""Flags that are left out, taken from the run that ``--resume`` or ``--pretrained`` names."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from chainer_mgpu._results import outputs
from chainer_mgpu._runtime.messages import quote
from chainer_mgpu.checkpoint.storage.folder import list_checkpoints
from chainer_mgpu.errors import InputError

DEVICE_FLAGS = ("devices", "gpu", "gpu0", "gpu1")
# These say where and how one command runs, and not what the run is.
_OF_ONE_COMMAND = ("help", "out", "resume", "mpi", "no_check")


@dataclasses.dataclass
class Sources:
    """Where the flags of a command came from. Flags go by their ``dest``.

    Attributes:
        actions: The parser's flags.
        given: Those on the command line.
        resumed: Those that came from the ``--resume`` run.
        inherited: Those that belong to a model, which ``--pretrained FOLDER`` takes.
        program: The words of the command that come before its flags.
        call: The name of the Python call, if the flags were its keywords.
    """

    actions: dict[str, argparse.Action] = dataclasses.field(default_factory=dict)
    given: set[str] = dataclasses.field(default_factory=set)
    resumed: set[str] = dataclasses.field(default_factory=set)
    inherited: Collection[str] = ()
    program: Sequence[str] = ()
    call: str | None = None

    def flag(self, name: str) -> str:
        action = self.actions.get(name)
        if action is None or not action.option_strings:
            return flag_of(name)
        return action.option_strings[0]

    def words(self, name: str, value: Any) -> list[str]:
        """The arguments that give a flag this value."""
        action = self.actions[name]
        if value is None:
            return []
        if isinstance(action, argparse.BooleanOptionalAction):
            return [action.option_strings[0 if value else 1]]
        if action.nargs == 0:
            return [self.flag(name)] if value == action.const else []
        if action.nargs not in (None, "?") and isinstance(value, list):
            return [self.flag(name), *map(str, value)]
        if name == "workers" and isinstance(value, list):
            value = [part for part in value if part != "auto"] or ["auto"]
        text = spell(value)
        return [f"{self.flag(name)}={text}"] if text.startswith("-") else [self.flag(name), text]


class Flags(argparse.Namespace):
    """Parsed flags. The slot keeps their sources out of ``vars``, and so out of the settings."""

    __slots__ = ("_sources",)
    _sources: Sources


def sources_of(args: argparse.Namespace) -> Sources:
    return getattr(args, "_sources", None) or Sources()


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def spell(value: Any) -> str:
    if value is None or value == []:
        return "none"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def remember(parser: argparse.ArgumentParser, args: Flags, never: Collection[str]) -> None:
    """Fills in ``args`` from the earlier run that it names. ``never`` must be given again."""
    sources = sources_of(args)
    if _is_of_a_run(args.resume):
        settings = outputs.read_settings(args.resume)
        for name in never:
            if settings.get(name) and name not in sources.given:
                raise InputError(
                    f"The run in {outputs.folder_of(args.resume)} had {sources.flag(name)} "
                    f"{quote(settings[name])}. A saved file never starts code, so give that again."
                )
        sources.resumed = _flags_to_resume(settings, sources) - set(never)
        take(parser, args, args.resume, settings, sources.resumed)
        if args.out is None and Path(args.resume).is_dir():
            args.out = args.resume
    source: Any = getattr(args, "pretrained", None)
    if "pretrained" not in sources.resumed and is_a_path(source) and _is_of_a_run(source):
        settings = outputs.read_settings(source)
        take(parser, args, source, settings, _flags_to_inherit(args, settings))


def find_resumed(args: argparse.Namespace) -> Path | None:
    """The folder of the checkpoints that the run goes on from, if any."""
    out, resume = getattr(args, "out", None), getattr(args, "resume", None)
    own = list_checkpoints(Path(out)) if out and os.path.isdir(out) else []
    if out and any(file.name == "checkpoint" for file in own):
        return Path(out)
    if resume and outputs.folder_of(resume).is_dir():
        folder = outputs.folder_of(resume)
        return folder if list_checkpoints(folder) else None
    return None


def is_a_path(pretrained: Any) -> bool:
    return pretrained not in (None, "none", "imagenet")


def _is_of_a_run(path: Any) -> bool:
    return bool(path) and os.path.isfile(outputs.folder_of(path) / outputs.SETTINGS)


def _flags_to_resume(settings: Mapping[str, Any], sources: Sources) -> set[str]:
    names = (settings.keys() & sources.actions.keys()) - sources.given - set(_OF_ONE_COMMAND)
    if sources.given & {"iteration", "epoch"}:
        names -= {"iteration", "epoch"}
    elif settings.get("epoch") is not None:
        names.discard("iteration")  # it followed from the epochs and the amount of data
    if sources.given & set(DEVICE_FLAGS):
        names -= {"devices", "shares"}
    if settings.get("mpi"):
        names.discard("devices")  # they are the first rank's
    return names


def _flags_to_inherit(args: Flags, settings: Mapping[str, Any]) -> set[str]:
    sources, model = sources_of(args), settings.get("model")
    is_offered = model in list(sources.actions["model"].choices or [model])
    if not is_offered or args.model not in (None, model):
        return set()  # loading the weights will say whether they fit
    names = set(sources.inherited) & settings.keys() & sources.actions.keys()
    return names - sources.given - sources.resumed


def take(
    parser: argparse.ArgumentParser,
    args: Flags,
    run: str,
    settings: Mapping[str, Any],
    names: Iterable[str],
) -> None:
    """Saved values pass the checks of typed ones, as people edit the file."""
    sources = sources_of(args)
    for name in sorted(names):
        action, value = sources.actions[name], settings[name]
        words = sources.words(name, value)
        if not words or not action.option_strings:
            continue
        try:
            if action.nargs == 0 and not isinstance(value, bool) and value != action.const:
                raise argparse.ArgumentError(action, f"{quote(value)} is not true or false")
            flag, equals, text = words[0].partition("=")
            texts = [text] if equals else words[1:]
            if action.nargs not in (None, "?", "*", "+") and len(texts) != action.nargs:
                raise argparse.ArgumentError(action, f"it takes {action.nargs} values")
            action(parser, args, parser._get_values(action, texts), flag)
        except argparse.ArgumentError as error:
            raise InputError(
                f'{outputs.folder_of(run) / outputs.SETTINGS} has an unusable "{name}": '
                f"{error.message}. Mend it there, or give {sources.flag(name)} yourself."
            ) from None
