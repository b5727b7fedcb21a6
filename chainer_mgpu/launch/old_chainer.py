"""Name the edit that a script needs where it uses what Chainer or NumPy has removed."""

from __future__ import annotations

import re
import traceback
from pathlib import Path

from chainer_mgpu.launch.resuming.fingerprint import is_own

_GONE = r"(?=.*'chainer[.']).*(?:has no attribute|cannot import name) '({})'"
_KEYWORD = r"unexpected keyword argument(?:\(s\))?"
_DEVICE_AS_NUMBER = "instances of ('[CG]puDevice' and 'int'|'int' and '[CG]puDevice')"
_NO_GRAPH = "Put the code that needs no gradient inside `with chainer.no_backprop_mode():`."
_LINKS = (
    "BatchNormalization|Bilinear|BinaryHierarchicalSoftmax|Convolution2D|DilatedConvolution2D|"
    "EmbedID|Inception|InceptionBN|Linear|NegativeSampling|PReLU"
)
# A pattern of the error's text, and the edit, which may quote its group.
_EDITS = {
    "volatile argument is not supported|Variable' object has no attribute 'volatile'": (
        f"Delete volatile. {_NO_GRAPH}"
    ),
    _GONE.format("Flag|flag|ON|OFF|AUTO"): rf"Delete \1 and volatile=. {_NO_GRAPH}",
    "(train|test) argument is not supported": (
        r'Delete \1=, and evaluate inside `with chainer.using_config("train", False):`.'
    ),
    "(use_cudnn|deterministic) argument is not supported": r"Delete \1=.",
    f"{_KEYWORD} 'use_cudnn'": "Delete use_cudnn=.",
    f"wscale is not supported|{_KEYWORD} 'wscale'": (
        "Write initialW=chainer.initializers.LeCunNormal(s ** 0.5) for wscale=s."
    ),
    f"_get_initializer.*{_KEYWORD} 'scale'": "Delete scale=, and give the initializer that scale.",
    rf"(?:Linear|Convolution2D)\..*{_KEYWORD} 'bias'|argument\(s\) 'bias'": (
        "Write initial_bias= for bias=."
    ),
    "invoke_before_training has been removed": (
        "Delete invoke_before_training, and pass call_before_training=True to trainer.extend."
    ),
    _GONE.format("FunctionSet"): "Write chainer.Chain for FunctionSet.",
    _GONE.format(_LINKS): r"Take \1 from chainer.links.",
    _GONE.format("init"): "Delete the call of cuda.init.",
    "'chainer.*cuda' has no attribute '((?:empty|full|ones|zeros)(?:_like)?)'": (
        r"Write cuda.cupy.\1 for cuda.\1."
    ),
    "object has no attribute 'zero_grads'": "Write model.zerograds() for optimizer.zero_grads().",
    "object has no attribute 'clip_grads'": (
        "Delete the call, and after setup add the hook chainer.optimizer_hooks.GradientClipping."
    ),
}


def explain(error: BaseException) -> str | None:
    """The script's line and the edit, if ``error`` comes of a removed name or argument."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.line and is_own(Path(frame.filename))]
    if not own:
        return None
    where, line = f"{own[-1].filename}, line {own[-1].lineno},", own[-1].line
    if own[-1] is frames[-1] and "has an inhomogeneous shape" in str(error):
        return (
            f"{where} is written for NumPy before 1.24, which made arrays of rows that differ in "
            f"length:\n    {line}\nIf they are meant to differ, add dtype=object."
        )
    if re.search(_DEVICE_AS_NUMBER, str(error)):
        return (
            f"{where} is written for Chainer 5 or earlier, where an updater's device was a number:"
            f"\n    {line}\nWrite `device.xp is not numpy` for `device >= 0`, and "
            "`device.xp is numpy` for `device < 0`."
        )
    for pattern, edit in _EDITS.items():
        if match := re.search(pattern, str(error)):
            fix = match.expand(edit)
            return f"{where} is written for Chainer 1, and this is Chainer 7:\n    {line}\n{fix}"
    return None
