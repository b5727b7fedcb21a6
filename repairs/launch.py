"""Openings in Chainer for the fused update and for ``run``. Unused, they change nothing."""

from __future__ import annotations

from repairs.kinds import Repair

_OPEN_UPDATE = """\
def _opened(update):
    @functools.wraps(update)
    def opened(self, *args, **kwds):
        around = self._around_update
        if around is None:
            return update(self, *args, **kwds)
        self._around_update = None  # a subclass may call its base's update
        try:
            return around(update, self, *args, **kwds)
        finally:
            self._around_update = around
    return opened


def _updated_params(optimizer, include_uninit=True):
    stand_ins = getattr(optimizer, '_stand_ins', None)
    if stand_ins is None:
        return optimizer.target.params(include_uninit)
    return [p for p in stand_ins if include_uninit or p.is_initialized]


"""
_OPTIMIZER_HOOKS = """\
    _around_update = None  # called with the class's update, and then that one's arguments
    _stand_ins = None  # the parameters to update, if not the target's
    _grads_are_finite = False  # known already

    def __init_subclass__(cls, **kwargs):
        super().__init_subclass__(**kwargs)
        if 'update' in vars(cls):
            cls.update = _opened(cls.update)
"""
_UPDATE_IN_PARTS = r"""        self._begin_update()
        self._apply_rules()
        self._end_update()

    def _begin_update(self):
\1
    def _apply_rules(self):
\2
    def _end_update(self):
"""
_NUMBER_HOOK = """\
choose_device = None  # takes a GPU's number, or None for any, and returns a device of Chainer's


def _from_number(number):
    if choose_device is not None and number >= 0:
        return getattr(choose_device(int(number)), 'device', DummyDevice)
    check_cuda_available()
    return Device(int(number))


def _gpu_means_cpu():
    return choose_device is not None and not isinstance(choose_device(None), GpuDevice)


"""


def _stay_on_the_cpu(file: str, result: str, edits: int = 1) -> Repair:
    return Repair(
        "A script that asks for a GPU may have been given only the CPU.",
        f"chainer/{file}",
        r'(?s)(    def to_gpu\((?:(?!def ).)*?:\n(?:        """.*?"""\n)?)(?=        [cd]\w+[. ])',
        rf"\1        if cuda._gpu_means_cpu():\n            return {result}\n",
        edits,
    )


REPAIRS = (
    Repair(
        "Nothing can act around an optimizer's update, or give it other parameters.",
        "chainer/optimizer.py",
        r"(?s)(import copy\n)(.*)(class Optimizer\(object\):.*?    _hookable = None\n)",
        rf"\1import functools\n\2{_OPEN_UPDATE}\3{_OPTIMIZER_HOOKS}",
    ),
    Repair(
        "Hooks and rules always get the target's parameters, one by one.",
        "chainer/optimizer.py",
        r"param in self\.target\.params\(\)(?=:\n +(?:hook\(|param\.update\(\)))",
        "param in _updated_params(self)",
        edits=2,
    ),
    Repair(
        "Hooks and rules always get the target's parameters, one by one.",
        "chainer/optimizer.py",
        r"name, param in self\.target\.namedparams\(False\)",
        "param in _updated_params(self, False)",
    ),
    Repair(
        "Hooks and rules always get the target's parameters, one by one.",
        "chainer/optimizer_hooks/gradient_clipping.py",
        r"opt\.target\.params\(False\)",
        "chainer.optimizer._updated_params(opt, False)",
        edits=2,
    ),
    Repair(
        "The rules cannot run apart from the hooks.",
        "chainer/optimizer.py",
        r"(?s)(        self\.reallocate_cleared_grads\(\)\n        self\.check_nan_in_grads.*?)\n"
        r"(        self\.t \+= 1\n.*?param\.update\(\)\n)\n",
        _UPDATE_IN_PARTS,
    ),
    Repair(
        "The overflow check waits for the GPU for each parameter, even if its answer is known.",
        "chainer/optimizer.py",
        r"(?<=self\._loss_scaling_isnan = False\n        if )",
        "self._grads_are_finite or ",
    ),
    Repair(
        "A GPU's number becomes a device in four places, and a launcher can choose in none.",
        "chainer/backends/cuda.py",
        r"(?:check_cuda_available\(\)\n +return Device|return cuda\.Device)"
        r"\((?:int\()?(device_id|device|arg)\)+",
        r"return _from_number(\1)",
        edits=3,
    ),
    Repair(
        "A GPU's number becomes a device in four places, and a launcher can choose in none.",
        "chainer/backends/cuda.py",
        r'(?s)(def from_device_id.*?""".*?"""\n)(.*?)(?=def get_device_from_id)',
        r"\1        if choose_device is not None:\n            return choose_device(device_id)\n\2"
        + _NUMBER_HOOK,
    ),
    Repair(
        "A script that asks for a GPU may have been given only the CPU.",
        "chainer/backends/cuda.py",
        r"(?=    check_cuda_available\(\)\n    if device is DummyDevice:)",
        "    if _gpu_means_cpu():\n        return to_cpu(array)\n",
    ),
    Repair(
        "A copy between cards may start before the first has finished the array.",
        "chainer/backends/cuda.py",
        r"(?<=            return array\n)(?=        is_numpy = False\n)",
        "        if getattr(config, '_through_host', False):\n"
        "            return _array_to_gpu(_array_to_cpu(array, None), device, stream)\n",
    ),
    _stay_on_the_cpu("device_resident.py", "self"),
    _stay_on_the_cpu("variable.py", "None", edits=2),
)
