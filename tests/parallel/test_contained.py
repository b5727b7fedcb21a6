"""The check for a self-contained forward: its two verdicts, and its guards."""

import gc
import importlib
import linecache
import sys
import textwrap
import weakref

import chainer
import chainer.functions as F
import chainer.links as L
import chainercv
import numpy as np
import pytest
from chainer.dataset import concat_examples

from chainer_mgpu import classification, detection
from chainer_mgpu.parallel.contained.check import Check
from chainer_mgpu.parallel.model.watcher import Watcher

from .harness import labelled

SCRIPT = """
import argparse, collections, contextlib, dataclasses, functools, itertools, math, random, time
import chainer, chainer.functions as F, chainer.links as L, numpy as np
from numpy.random import rand
import own_settings

SCALE, TABLE, LOG, MASK = 1.0, {{"gain": [1.0]}}, [], np.ones(3, "f")
ARGS, RNG, TEACHER = argparse.Namespace(beta=1.0, out="a"), np.random.RandomState(0), L.Linear(4, 3)
Pair = collections.namedtuple("Pair", "a b")

@dataclasses.dataclass
class Options:
    rate: float = 1.0

def annealed(value):
    def get():
        return value
    def put(new):
        nonlocal value
        value = new
    return get, put

get_rate, put_rate = annealed(1.0)

def with_default(y, gain=1.0):
    return y * gain

def shouting(y):
    print(y)
    return y

@contextlib.contextmanager
def shouting_context():
    print("in")
    yield

class Square(chainer.FunctionNode):
    def __init__(self, gain=1):
        self.gain = gain

    def forward_cpu(self, inputs):
        self.x, = inputs
        return np.where(True, self.x * self.x, 0) * self.gain,

    def backward(self, indexes, gys):
        return gys[0] * 2 * self.x * own_settings.SLOPE,

class Shouting(Square):
    def backward(self, indexes, gys):
        print(gys)

class Counter:
    n = 0

    def __call__(self, y):
        self.n += 1
        return y

class Net(chainer.Chain):
    ratio = 0.5

    def __init__(self):
        super().__init__()
        print("built")
        with self.init_scope():
            self.fc, self.bn, self.drop = L.Linear(4, 3), L.BatchNormalization(3), Drop()
        self.n, self.beta, self.names, self.history, self.mask = 0, 1.0, ["bn"], [], np.ones(3, "f")
        self.options, self.counter, self.rng, self.__gain = Options(), Counter, RNG, 1.0
        self.optimizer, self.ticks, self.say = chainer.optimizers.SGD(), itertools.count(), [print]
        self.activation = functools.partial(F.leaky_relu, slope=0.1)
        self.add_persistent("n_seen", 0)

    def forward(self, x, t, train=True):
        y = self.bn(self.fc(x))
{body}
        return F.softmax_cross_entropy(y, t)

    def train(self):
        print("training")

    @property
    def doubled(self):
        return 2 * SCALE

    @staticmethod
    def log(y):
        LOG.append(y)

class Drop(chainer.Link):
    def forward(self, x):
        return F.dropout(x, Net.ratio)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Imports the script with some more lines in its forward."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_settings.py").write_text("import os\nSLOPE = 1.0\n", encoding="utf-8")

    def load(body, more=""):
        text = SCRIPT.format(body=textwrap.indent(body, " " * 8)) + textwrap.dedent(more)
        (tmp_path / "own_script.py").write_text(text, encoding="utf-8")
        importlib.invalidate_caches()
        return importlib.import_module("own_script")

    yield load
    for name in ("own_script", "own_settings"):
        sys.modules.pop(name, None)


def line_of(text):
    lines = SCRIPT.splitlines()
    return next(i for i, line in enumerate(lines, 1) if text in line)


REPEATABLE = [
    "y = y * SCALE * TABLE['gain'][0] * ARGS.beta * own_settings.SLOPE * get_rate() * self.doubled",
    "y = y * self.beta * self.options.rate * self.__gain * np.float32(math.sqrt(2)) * np.sqrt(2)",
    "y = self.drop(self.activation(with_default(y)))",
    "y = Square(2).apply((y,))[0]",
    "y = Pair(y, Options(2.0)).a",
    "self.y = y\nchainer.report({'y': F.mean(self.y)}, self)",
    "if train:\n    self.y = y\nelse:\n    self.y = -y\ny = self.y",
    "ys = []\nfor link in self.children():\n    ys.append(link(y))\ny = sum(ys)",
    "n, c = y.shape\nif n > 1 and chainer.config.train and t is not None:\n    y = y / float(n)",
    "for i, h in enumerate([y, y]):\n    if i == 0:\n        y += h",
    "y = y * self.xp.ones(np.prod(y.shape[1:]), y.dtype) + F.add(y, y)",
    "t[t == 255] = -1",
    "if y.ndim != 2:\n    raise ValueError(repr(y))",
    "with chainer.using_config('train', False):\n    y = (lambda h: h * 2)(y)",
]
EAGER = {
    "y = y * np.random.rand()": "random numbers",
    "y = y * random.random()": "random numbers",
    "y = y * self.xp.random.rand(3)": "random numbers",
    "if F.max(y).array > 1:\n    y = y / 2": "branch",
    "n = (t > 0).sum()\ny = y / n if n else y": "branch",
    "while not (x < 1).all():\n    x = x / 2": "branch",
    "y = y / float(y.array.max())": "by float",
    "y = y / max((t > 0).sum(), 1)": "by max",
    "y = y / y.array.max().item()": "by item",
    "labels = chainer.cuda.to_cpu(t)": "by to_cpu",
    "y = y * self.xp.asarray([1, 2, 3])": "by asarray",
    "y = y * np.ones(3, 'f')": "by np.ones",
    "self.n_seen += 1": "keeps self.n_seen",
}
THREADS = {
    "print(y)": "uses print",
    "if self.beta < 0:\n    print(y)": "uses print",
    "self.n += 1": "keeps self.n",
    "self.n: int = self.n + 1": "keeps self.n",
    "self.n = getattr(self, 'n', 0) + 1": "keeps self.n",
    "if self.beta:\n    self.last = y\ny = y + self.last": "keeps self.last",
    "self.history.append(y)": "keeps self.history",
    "history = self.history\nhistory.append(y)": "keeps self.history",
    "self.mask[0] = 0": "keeps self.mask",
    "np.add(self.mask, 1, out=self.mask)": "keeps self.mask",
    "self.fc.W.array *= 0.9": "keeps self.fc",
    "for p in self.params():\n    p.array[...] = 0": "keeps self.params",
    "TABLE['gain'] = 2": "edits TABLE",
    "chainer.config.train = False": "edits chainer",
    "global SCALE\nSCALE = 2": "global SCALE",
    "import os": "import os",
    "y = y * time.time()": "uses time",
    "y = y * rand()": "rand",
    "y = y * RNG.rand()": "RandomState outside the model",
    "y = y + TEACHER(x)": "Linear outside the model",
    "y = y * self.optimizer.t": "a SGD",
    "y = y * next(self.ticks)": "a count",
    "self.say[0](y)": "uses Net.say",
    "np.save('y', y.array)": "calls save",
    "chainer.serializers.save_npz('m', self)": "chainer.serializers",
    "y = y * eval('SCALE')": "uses eval",
    "y = y * own_settings.os.getpid()": "uses os",
    "setattr(self, 'n', 1)": "uses setattr",
}
THREADS_ELSEWHERE = {
    "y = shouting(y)": "    print(y)",
    "with shouting_context():\n    pass": 'print("in")',
    "y = Shouting().apply((y,))[0]": "print(gys)",
    "self.log(y)": "LOG.append",
    "y = self[self.names[0]](y)": "def forward(self, x, t",  # which might be the optimizer
    "put_rate(2)": "nonlocal value",
    "Net()": 'print("built")',
}


@pytest.mark.parametrize("body", REPEATABLE)
def test_a_forward_that_does_the_same_at_every_step(body, script):
    check = Check(script(body).Net(), [], set())
    assert (check.needs_thread, check.needs_eager) == (None, None)


@pytest.mark.parametrize("body", EAGER)
def test_a_forward_that_a_process_may_run_and_no_recording(body, script):
    check = Check(script(body).Net(), [], set())
    assert check.needs_thread is None
    assert EAGER[body] in check.needs_eager


@pytest.mark.parametrize("body", THREADS)
def test_a_forward_that_needs_the_users_program(body, script):
    check = Check(script(body).Net(), [], set())
    assert THREADS[body] in check.needs_thread
    assert check.needs_eager == check.needs_thread
    first = line_of("{body}")
    places = [f"own_script.py:{first + i} " for i in range(3)]
    assert check.needs_thread.startswith(tuple(places))


@pytest.mark.parametrize("body", THREADS_ELSEWHERE)
def test_what_forward_calls_counts_too(body, script):
    reason = Check(script(body).Net(), [], set()).needs_thread
    assert reason.startswith(f"own_script.py:{line_of(THREADS_ELSEWHERE[body])} ")


HOOKS = """
class OnLinks(chainer.LinkHook):
    def forward_postprocess(self, args):
        LOG.append(args.out)

class OnFunctions(chainer.FunctionHook):
    def backward_preprocess(self, function, in_data, out_grad):
        print(function)

def loss(model, x, t):
    return shouting(model(x, t))
"""


def test_callables_hooks_and_patches_count_too(script, monkeypatch):
    module = script("pass", HOOKS)
    model = module.Net()

    def reason(*callables):
        return Check(model, callables, set()).needs_thread or ""

    assert not reason(concat_examples, model.forward)
    assert "uses print" in reason(module.loss)
    assert "uses print" in reason(chainer.dataset.converter()(module.shouting))
    assert "keeps self.n" in reason(module.Counter())
    with module.OnFunctions():
        assert "uses print" in reason()
    with module.OnLinks():
        assert "edits LOG" in reason()
    with monkeypatch.context() as patch:
        patch.setattr(
            type(F.relu(chainer.Variable(np.ones(1))).creator), "forward_cpu", module.shouting
        )
        assert "uses print" in reason()
    model.fc.add_hook(module.OnLinks())
    assert "edits LOG" in reason()


def test_a_computed_name_may_be_any_methods(script):
    model = script("y = getattr(self, self.names[0])(y)").Net()
    del model.optimizer, model.ticks, model.say, model.counter, model.rng
    assert Check(model, [], set()).needs_thread.endswith(("uses print", "edits LOG"))


def test_a_class_that_a_call_has_made_is_the_users(script):
    made = type("Made", (chainer.Chain,), {"forward": script("pass").shouting})
    assert "uses print" in Check(made(), [], set()).needs_thread


def test_recurrent_state_may_go_to_a_process():
    check = Check(L.Classifier(L.LSTM(4, 3)), [], set())
    assert (check.needs_thread, check.needs_eager) == (None, "LSTM keeps its state between steps")


# An edit, the name that it is reported by, and whether it lies outside the model.
EDITS = {
    "SCALE = 2.0": ("SCALE", True),
    "TABLE['gain'][0] = 2.0": ("TABLE", True),
    "MASK[1] = 0": ("MASK", True),
    "ARGS.beta = 2.0": ("ARGS.beta", True),
    "own_settings.SLOPE = 2.0": ("own_settings.SLOPE", True),
    "own_settings.late = 2.0": ("own_settings.late", True),
    "put_rate(2.0)": ("value", True),
    "with_default.__defaults__ = (2.0,)": ("with_default.__defaults__", True),
    "with_default = shouting": ("with_default", True),
    "Net.ratio = 0.1": ("Net.ratio", True),
    "Drop.forward = shouting": ("Drop.forward", True),
    "model.beta = 2.0": ("Net.beta", False),
    "model.mask[1] = 0": ("Net.mask", False),
    "model.options.rate = 2.0": ("Net.options.rate", False),
    "model.activation.keywords['slope'] = 0.2": ("Net.activation", False),
    "model.late = 2.0": ("Net", False),
    "model.bn.decay = 0.5": ("BatchNormalization.decay", False),
    "model.fc = L.Linear(4, 3)": ("Net.fc", False),
    "model.fc.add_hook(chainer.LinkHook())": ("Linear", False),
}
READS_ALL = """
y = y * self.doubled * TABLE["gain"][0] * MASK * ARGS.beta * get_rate() * self.beta * self.mask
y = self.drop(self.activation(with_default(y))) * self.options.rate * getattr(self, "late", 1)
self.y = y = Square().apply((y,))[0] * getattr(own_settings, "late", 1)
"""


@pytest.mark.parametrize("edit", EDITS)
def test_a_guard_names_what_has_changed_once(edit, script):
    module = script(READS_ALL)
    module.model = model = module.Net()
    model(*concat_examples(labelled()))
    check = Check(model, [], set())
    assert check.needs_eager is None
    model(*concat_examples(labelled())).backward()
    exec("ARGS.out, model.n, model.beta = 'b', 1, float('1')", vars(module))  # none of its concern
    assert check.changes() == []
    exec(edit, vars(module))
    found = [(change.origin.label, change.origin.is_outside) for change in check.changes()]
    assert EDITS[edit] in found
    assert check.changes() == []


def test_the_config_and_the_hooks_are_guarded():
    check = Check(L.Classifier(L.Linear(4, 3)), [], set())
    with chainer.using_config("train", False):
        assert [change.origin.label for change in check.changes()] == ["chainer.config"]
    check.changes()
    with chainer.FunctionHook():
        assert [change.may_bring_code for change in check.changes()] == [True]


def test_state_that_no_line_shows_is_seen_after_a_pass(script):
    module = script("halve(self.mask)", "def halve(array):\n    array *= 0.5")
    model = module.Net()
    check = Check(model, [], set())
    model(*concat_examples(labelled()))
    assert [(change.origin.label, change.is_state) for change in check.changes()] == [
        ("Net.mask", True)
    ]


def test_what_only_a_library_reads_is_guarded_and_no_state():
    model = L.Linear(4, 3).add_hook(chainer.link_hooks.SpectralNormalization())
    model(np.ones((1, 4), np.float32))
    check = Check(model, [], set())
    model(np.ones((1, 4), np.float32))
    assert [change.is_state for change in check.changes()] == [False]


def test_a_growing_list_of_variables_is_no_result(script):
    model = script("keep(self.history, y)", "def keep(ys, y):\n    ys.append(y)").Net()
    check = Check(model, [], {(id(model), "history")})
    model(*concat_examples(labelled()))
    assert [change.origin.label for change in check.changes()] == ["Net.history"]


def test_a_check_keeps_no_graph_alive(script):
    model, outputs = L.Classifier(script("self.y = y").Net(), lambda y, t: y, lambda y, t: y), set()
    model.predictor.forward = lambda x: type(model.predictor).forward(model.predictor, x, t)
    (x, t), watcher = concat_examples(labelled()), Watcher(model, outputs, False)
    watcher.before_forward()
    model(x, t)
    watcher.after_forward()
    check, results = (
        Check(model, [], outputs),
        [weakref.ref(model.y), weakref.ref(model.predictor.y)],
    )
    watcher.before_forward()
    model(x, t)
    gc.collect()
    assert [result() for result in results] == [None, None]
    assert check.changes() == []


def test_a_file_that_was_edited_since_is_not_believed(script, tmp_path):
    model = script("self.n += 1").Net()
    path = tmp_path / "own_script.py"
    path.write_text(path.read_text("utf-8").replace("self.n += 1", "self.n = 1"), "utf-8")
    assert "source is gone or has changed" in Check(model, [], set()).needs_thread


def test_a_notebooks_cell_is_read(monkeypatch):
    statements = ["import chainer.functions as F\n", "def loss(x):\n    return F.sum(x)\n"]
    cell, names = "".join(statements), {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    for i, statement in enumerate(statements):
        exec(compile("\n" * i + statement, "<cell>", "exec"), names)
    assert Check(chainer.Link(), [names["loss"]], set()).needs_eager is None


NETWORKS = {
    "our classifier": lambda: L.Classifier(classification.build_model("resnet18", 3)),
    "our detector": lambda: detection.MultiboxTrainChain(detection.build_model("ssd-tiny", 3)),
    "ChainerCV's": lambda: chainercv.links.PixelwiseSoftmaxClassifier(
        chainercv.links.SegNetBasic(3)
    ),
    "a sequence": lambda: chainer.Sequential(L.Linear(3), F.relu, lambda x: F.dropout(x, 0.1)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_known_networks_pass(name):
    assert Check(NETWORKS[name](), [concat_examples], set()).needs_eager is None
