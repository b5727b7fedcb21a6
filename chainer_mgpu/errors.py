"""The errors and the warning of this package. Each message gives the cause and the fix."""

BAD_INPUT_EXIT_CODE = 2  # as argparse; the Windows launcher stops if its first start gives it


class MgpuError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(MgpuError, ValueError):
    """A file, flag, argument or device cannot be used. Running again will not help."""


class RunError(MgpuError, RuntimeError):
    """A device, worker or disk failed during a run. A restart may help."""


class DivergenceError(RunError):
    """A loss, an output or a weight is not finite. The run's present state is not saved."""


class MgpuWarning(UserWarning):
    """The run goes on, but not quite as asked."""
