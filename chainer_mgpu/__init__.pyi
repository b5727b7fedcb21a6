from . import classification as classification
from . import datasets as datasets
from . import detection as detection
from . import inference as inference
from . import mpi as mpi
from .checkpoint import Checkpointer as Checkpointer
from .checkpoint import load_weights as load_weights
from .checkpoint import resumable_steps as resumable_steps
from .data.prefetch.iterator import PrefetchIterator as PrefetchIterator
from .errors import InputError as InputError
from .errors import MgpuError as MgpuError
from .errors import MgpuWarning as MgpuWarning
from .errors import RunError as RunError
from .parallel import Evaluator as Evaluator
from .parallel import ParallelUpdater as ParallelUpdater
from .parallel import Replicas as Replicas
from .parallel import StepTimes as StepTimes
from .tasks.classifier import Classifier as Classifier
from .tasks.detector import Detector as Detector

__version__: str
