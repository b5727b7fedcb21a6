"""A command as a Python call: keywords for its flags, and nothing left behind in the process."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import functools
import inspect
import random
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import chainer
import numpy as np
from chainer.backends import cuda
from tqdm import tqdm

from chainer_mgpu._runtime import messages
from chainer_mgpu._runtime.entry import having_streams
from chainer_mgpu.errors import InputError, MgpuError
from chainer_mgpu.experiment.flags.command import ArgumentParser
from chainer_mgpu.experiment.flags.remembering import flag_of, spell
from chainer_mgpu.experiment.flags.user_code import GivenFunction

Function = TypeVar("Function", bound=Callable[..., Any])

# A flag, and the word after it, which may be its value.
_FLAG = re.compile(r"(?<![^\s(`/])(--[a-z][a-z0-9-]*)(?: ([^\s:;)]*[^\s:;),.]))?")
_WORDS_FOR_VALUES = ("auto", "cpu", "cpu,cpu", "imagenet", "none", "voc")
_INTERRUPTED = 128 + signal.SIGINT


@contextlib.contextmanager
def calling(
    parser: ArgumentParser, name: str, options: Mapping[str, Any]
) -> Iterator[argparse.Namespace]:
    """Gives the parsed ``options`` of the call ``name``. Inside, messages name keywords."""
    parser._call = name
    respell = functools.partial(_as_keywords, parser, options)
    with messages.respelling(respell), _restoring_the_process():
        try:
            yield _parse(parser, name, options)
        except MgpuError as error:
            error.args = (respell(str(error)),)
            raise
        except SystemExit as stop:
            if stop.code == _INTERRUPTED:
                raise KeyboardInterrupt from None
            raise  # the system has asked the process to end


def showing(options: type) -> Callable[[Function], Function]:
    """Spells out ``**options`` in the signature, for ``help`` and for notebooks."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        for name in options.__annotations__:
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None))
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return decorate


def _parse(parser: ArgumentParser, call: str, options: Mapping[str, Any]) -> argparse.Namespace:
    actions = parser._option_string_actions
    known = [_keyword_of(flag) for flag in actions if flag.startswith("--") and flag != "--help"]
    words, functions = [], {}
    for name, value in options.items():
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise InputError(f"{call} has no option {name}. Did you mean {nearest}?")
        if callable(value):
            value = functions[name] = GivenFunction(value)
        if value is not None:
            words += _words(actions, name, value)
    try:
        args = parser.parse_args(words)
    except InputError as error:
        text = str(error).replace("See --help.", f"See help({call}).")
        raise InputError(re.sub(r"argument (--[\w-]+)(/-[\w-]+)*", r"\1", text)) from None
    vars(args).update(functions)
    return args


def _words(actions: Mapping[str, argparse.Action], name: str, value: Any) -> list[str]:
    flag = flag_of(name)
    if isinstance(value, tuple | range | np.ndarray):
        value = list(value)
    if name == "workers" and isinstance(value, list):  # as settings.json has it
        value = [part for part in value if part != "auto"] or ["auto"]
    if actions[flag].nargs == "*":
        return [flag, *map(str, value if isinstance(value, list) else [value])]
    if actions[flag].nargs != 0:
        return [f"{flag}={spell(value)}"]
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} is {value!r}. Pass True or False.")
    if value:
        return [flag]
    opposite = flag_of(name.removeprefix("no_") if name.startswith("no_") else f"no_{name}")
    return [opposite] if opposite in actions else []


def _keyword_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _as_keywords(parser: ArgumentParser, options: Mapping[str, Any], text: str) -> str:
    """``--size 64`` becomes ``size=64``, for the flags that this call takes."""

    def respell(match: re.Match[str]) -> str:
        flag, word = match.groups()
        action = parser._option_string_actions.get(flag)
        if action is None or flag == "--help":
            return match[0]
        keyword, rest = _keyword_of(flag), match[0].removeprefix(flag)
        if action.nargs == 0:
            return f"{keyword}=True{rest}"
        if word is None:
            return f"{keyword}="
        if re.fullmatch(r"-?[\d.]+(e-?\d+)?|[A-Z]+", word):
            return f"{keyword}={word}"
        values = [*(action.choices or ()), *_WORDS_FOR_VALUES, spell(options.get(keyword))]
        if word in values or re.search(r"[\d/\\]", word):
            return f"{keyword}={word!r}"
        return f"{keyword}={rest}"

    return _FLAG.sub(respell, text)


@contextlib.contextmanager
def _restoring_the_process() -> Iterator[None]:
    """Starts from a new process's settings, and puts back those that a run changes."""
    with contextlib.ExitStack() as stack:
        config = vars(chainer.global_config)
        stack.callback(config.update, dict(config))
        chainer.global_config.dtype = np.dtype(np.float32)
        stack.enter_context(chainer.using_config("train", True))
        stack.enter_context(chainer.force_backprop_mode())
        stack.callback(cuda.set_max_workspace_size, cuda.get_max_workspace_size())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.enter_context(having_streams())
        stack.callback(setattr, sys, "stdout", sys.stdout)
        stack.callback(sys.path.__setitem__, slice(None), list(sys.path))
        # Progress bars would leave a thread and, for their lock, a process.
        stack.callback(setattr, tqdm, "monitor_interval", tqdm.monitor_interval)
        tqdm.monitor_interval = 0
        if not hasattr(tqdm, "_lock"):
            tqdm.set_lock(threading.RLock())
            stack.callback(delattr, tqdm, "_lock")
        if cuda.available:
            generators = cuda.cupy.random._generator._random_states
            stack.callback(generators.update, dict(generators))
            stack.callback(generators.clear)
            generators.clear()
        yield
