"""One training step on several devices. ``docs/architecture.rst`` maps the modules."""

from chainer_mgpu.parallel.evaluator import Evaluator
from chainer_mgpu.parallel.replicas import Replicas
from chainer_mgpu.parallel.step_times import StepTimes
from chainer_mgpu.parallel.updater import ParallelUpdater

__all__ = ["Evaluator", "ParallelUpdater", "Replicas", "StepTimes"]
