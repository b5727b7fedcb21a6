"""Scripts that must learn on N devices what they learn on one."""

import functools
import threading
import types

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import link_hooks
from chainer.dataset import concat_examples
from chainer.training import extensions

from .harness import N_CLASSES, N_FEATURES, Case, Mlp, Net, labelled, with_batchnorm


class Ragged(Net):
    def forward(self, xs, t):
        return super().forward(F.stack([F.mean(x, axis=0) for x in xs]), t)


def ragged_data():
    return [(np.tile(x, (i % 3 + 1, 1)) + i % 2, t) for i, (x, t) in enumerate(labelled())]


@chainer.dataset.converter()
def ragged_converter(batch, device):
    return [device.send(x) for x, _ in batch], device.send(np.array([t for _, t in batch]))


class Autoencoder(Mlp):
    def forward(self, x):
        loss = F.mean_squared_error(super().forward(x), x[:, :N_CLASSES])
        chainer.report({"loss": loss}, self)
        return loss


def doubled(model, x, t):
    return 2 * model(x, t)


class Methods(Net):
    def other_loss(self, x, t):
        return doubled(self, x, t)

    def make_loss(self, weight):
        return lambda x, t: weight * self(x, t)


class Shared(Net):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.again = self.l2
            self.twin = L.Linear(5, 5)
            self.alias = self.l2.copy("share")
        self.twin.W = self.l2.W

    def predict(self, x):
        return self.l3(self.alias(F.tanh(self.twin(self.again(F.tanh(self.l2(self.l1(x))))))))


class Unused(Net):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.idle = L.Linear(2, 2)
            self.never_initialised = L.Linear(2)


class Branching(Net):
    """Only examples with a large first feature reach ``rare``."""

    def __init__(self, lazy=False):
        super().__init__(lazy)
        with self.init_scope():
            self.rare = L.Linear(None if lazy else N_FEATURES, N_FEATURES)

    def predict(self, x):
        taken = x[:, :1] > 5
        if bool(taken.any()):
            x = x + self.rare(x) * taken.astype(x.dtype)
        return super().predict(x)


def one_outlier(position):
    data = labelled()
    data[position][0][0] = 6
    return data


class InOrder(list):
    """Stands at a known place in SerialIterator's order, whatever it shuffles."""

    def __init__(self, examples):
        super().__init__(examples)
        self._n_taken = 0

    def __getitem__(self, _):
        self._n_taken += 1
        return super().__getitem__((self._n_taken - 1) % len(self))


class MakesArrays(Net):
    def predict(self, x):
        return super().predict(x + self.xp.arange(N_FEATURES, dtype=np.float32))


class Architecture(Net):
    def __init__(self):
        super().__init__()
        self.alpha = chainer.Variable(np.linspace(0, 1, N_CLASSES, dtype=np.float32))
        self.betas = [chainer.Parameter(np.ones(N_CLASSES, np.float32))]

    def unregistered(self):
        return [self.alpha, *self.betas]

    def predict(self, x):
        return super().predict(x) * self.alpha + self.betas[0]


def descend_architecture(model, optimizer, iteration):
    for variable in model.unregistered():
        variable.array = variable.array - 0.5 * variable.grad
        variable.cleargrad()


class Attributes(Net):
    def __init__(self):
        super().__init__()
        self.rate = 1.0
        self.settings = types.SimpleNamespace(gains={"out": [1.0]})
        self.table = np.ones(N_CLASSES, np.float32)
        self.lock = threading.Lock()

    def __getstate__(self):
        return {**vars(self), "lock": None}

    def predict(self, x):
        gain = self.rate * self.settings.gains["out"][0] * getattr(self, "late", 1)
        return (
            super().predict(x)
            * gain
            * getattr(chainer.config, "gain", 1)
            * self.xp.asarray(self.table)
        )


def edit_attributes(model, optimizer, iteration):
    if iteration == 1:
        model.rate, model.late = 0.5, 3
    elif iteration == 2:
        model.settings.gains["out"][0] = 2.0
        del model.late
    else:
        model.table[1] = 0


class Masked(Net):
    def predict(self, x):
        if not hasattr(self, "mask"):
            return super().predict(x)
        return super().predict(x * self.mask)


def edit_mask(model, optimizer, iteration):
    if iteration == 1:
        model.mask = model.xp.ones(N_FEATURES, np.float32)
    else:
        model.mask[iteration - 1] = 0


def edit_config(model, optimizer, iteration):
    chainer.config.gain = iteration + 1
    if iteration == 4:
        del chainer.config.gain


def edit_weights(model, optimizer, iteration):
    model.l1.W.array[0] = 0.25
    model.l2.W.array = model.l2.W.array * 0.5
    if iteration == 2:
        values = {"W": np.full((N_CLASSES, 5), 0.1, np.float32), "b": np.arange(3, dtype="f")}
        chainer.serializers.NpzDeserializer(values).load(model.l3)


class SkipsFrozen(Net):
    def predict(self, x):
        return super().predict(x) * (1 if self.l1.update_enabled else 0.5)


def toggle_freezing(model, optimizer, iteration):
    (model.l1.disable_update if iteration % 2 else model.l1.enable_update)()


def swap_layer(model, optimizer, iteration):
    if iteration == 2:
        model.l2 = L.Linear(5, 5, initialW=np.eye(5)).to_device(model.device)
        optimizer.setup(model)


def visit_cpu(model, optimizer, iteration):
    device = model.device
    model.to_device("@numpy")
    model.to_device(device)


class Halve(chainer.LinkHook):
    def forward_preprocess(self, args):
        if isinstance(args.link, L.Linear):
            self.halve(args.link, 0.5)

    def forward_postprocess(self, args):
        if isinstance(args.link, L.Linear):
            self.halve(args.link, 2)

    def halve(self, link, factor):
        link.gain = getattr(link, "gain", 1) * factor


class Gained(L.Linear):
    def forward(self, x):
        return super().forward(x) * getattr(self, "gain", 1)


def toggle_global_hook(model, optimizer, iteration):
    if iteration == 1:
        Halve().__enter__()
    elif iteration == 3:
        Halve().__exit__()


class Penalised(Net):
    def forward(self, x, t):
        x = chainer.Variable(x)
        (gradient,) = chainer.grad([F.sum(self.predict(x))], [x], enable_double_backprop=True)
        return super().forward(x, t) + F.mean(gradient * gradient)


class Counting(Net):
    def predict(self, x):
        self.n_calls = getattr(self, "n_calls", 0) + 1
        return super().predict(x) / self.n_calls


def assign_computed_mask(model, optimizer, iteration):
    model.mask = F.sigmoid(model.xp.arange(N_FEATURES, dtype=np.float32) - iteration)


def spectral(lazy):
    model = Net(lazy)
    model.l2.add_hook(link_hooks.SpectralNormalization())
    return model


def add_link_hook(model, optimizer, iteration):
    if iteration == 1:
        model.l2.add_hook(link_hooks.SpectralNormalization())
        model.l1.add_hook(link_hooks.WeightStandardization())
    elif iteration == 3:
        model.l2.delete_hook("SpectralNormalization")


class OwnLambda(Net):
    def __init__(self):
        super().__init__()
        self.predict = lambda x: self.l3(self.l1(x))


class Reporting(Net):
    def forward(self, x, t):
        y = self.predict(x)
        n_right = (y.array.argmax(axis=1) == t).sum()
        chainer.report({"mean": F.mean(y)}, self.l3)
        chainer.report({"right": n_right.astype(np.float32), "n": len(t)}, self)
        chainer.report({"bare": 0.25, "pair": (F.mean(x), len(t))})
        return F.softmax_cross_entropy(y, t)


class IgnoresLabels(Net):
    def forward(self, x, t):
        loss = F.softmax_cross_entropy(self.predict(x), t, ignore_label=0)
        chainer.report({"loss": loss}, self)
        return loss


def count_labels(shard):
    return sum(t != 0 for _, t in shard)


class NoGraphWithoutLabels(chainer.Chain):
    """As multibox_loss: a shard with nothing to learn from returns a constant."""

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.predictor = with_batchnorm().predictor

    def forward(self, x, t):
        y = self.predictor(x)
        if not bool((t != 0).any()):
            return chainer.Variable(self.xp.zeros((), np.float32))
        return F.softmax_cross_entropy(y, t, ignore_label=0)


def labels_in_front():
    return InOrder((x, np.int32(i % 7 < 2) * (i % 2 + 1)) for i, (x, _) in enumerate(labelled(21)))


def convolutional():
    return L.Classifier(
        chainer.Sequential(
            lambda x: F.reshape(x, (-1, 1, 2, 2)),
            L.Convolution2D(1, 3, 2, pad=1, nobias=True),
            L.BatchNormalization(3),
            F.tanh,
            L.Linear(27, N_CLASSES),
        )
    )


def stock_extensions(trainer, model):
    validation = chainer.iterators.SerialIterator(labelled(8), 4, repeat=False, shuffle=False)
    every_step = 1, "iteration"
    statistics = {"mean": lambda x: x.mean(), "max": lambda x: x.max()}
    for extension in (
        extensions.Evaluator(validation, model, device=model.device),
        extensions.ExponentialShift("lr", 0.9),
        extensions.FailOnNonNumber(),
        extensions.ParameterStatistics(model.predictor, statistics, trigger=every_step),
        extensions.observe_lr(),
        extensions.unchain_variables(),
        extensions.DumpGraph("main/loss"),
        extensions.LogReport(trigger=every_step),
        extensions.snapshot(),
        extensions.snapshot_object(model, "model"),
    ):
        trainer.extend(extension, trigger=every_step)


def with_hooks(*hooks):
    return lambda model, optimizer: [optimizer.add_hook(hook) for hook in hooks]


DECAY_AND_CLIP = with_hooks(
    chainer.optimizer_hooks.WeightDecay(0.1), chainer.optimizer_hooks.GradientClipping(0.2)
)
SYNC = {"sync_batchnorm": True}

CASES = {
    "uneven batch": Case(),
    "batch of one": Case(batch_size=1),
    "short last batch": Case(batch_size=11, repeat=False, n_steps=3),
    "dict examples": Case(data=lambda: [{"x": x, "t": t} for x, t in labelled()]),
    "bare examples": Case(Autoencoder, data=lambda: [x for x, _ in labelled()]),
    "ragged examples": Case(Ragged, ragged_data, shared=lambda _: {"converter": ragged_converter}),
    "plain converter": Case(
        shared=lambda _: {"converter": lambda batch, device: concat_examples(batch[::-1], device)}
    ),
    "loss is a method": Case(Methods, shared=lambda model: {"loss_func": model.other_loss}),
    "loss made by a method": Case(Methods, shared=lambda m: {"loss_func": m.make_loss(2.0)}),
    "loss is a partial": Case(shared=lambda m: {"loss_func": functools.partial(doubled, m)}),
    "lazy": Case(lambda: Net(lazy=True), n_steps=6),
    "lazy in a late branch": Case(lambda: Branching(True), lambda: InOrder(one_outlier(13))),
    "lazy in the last shard": Case(lambda: Branching(True), lambda: InOrder(one_outlier(6))),
    "branch": Case(Branching, lambda: InOrder(one_outlier(13)), prepare=DECAY_AND_CLIP),
    "shared": Case(Shared, prepare=DECAY_AND_CLIP),
    "unused": Case(Unused, prepare=DECAY_AND_CLIP),
    "frozen": Case(SkipsFrozen, prepare=DECAY_AND_CLIP, between=toggle_freezing),
    "sequential": Case(
        lambda: L.Classifier(
            chainer.Sequential(
                L.Linear(5), F.tanh, L.Linear(5, 5), lambda x: x * 2, L.Linear(5, 5), L.Linear(3)
            )
        )
    ),
    "lambda over self": Case(OwnLambda),
    "spectral normalisation": Case(lambda: spectral(lazy=False)),
    "lazy spectral normalisation": Case(lambda: spectral(lazy=True)),
    "link hooks added later": Case(between=add_link_hook),
    "global link hook": Case(lambda: L.Classifier(Gained(4, 3)), between=toggle_global_hook),
    "arrays made in forward": Case(MakesArrays),
    "unregistered variables": Case(Architecture, between=descend_architecture),
    "edited weights": Case(between=edit_weights),
    "edited attributes": Case(Attributes, between=edit_attributes),
    "edited array attribute": Case(Masked, between=edit_mask),
    "edited config": Case(Attributes, between=edit_config),
    "swapped layer": Case(between=swap_layer),
    "model visits the cpu": Case(between=visit_cpu),
    "reports": Case(
        Reporting,
        extend=lambda trainer, _: trainer.extend(
            extensions.MicroAverage("main/right", "main/n", "micro", (2, "iteration"))
        ),
    ),
    "shard weight": Case(IgnoresLabels, labels_in_front, ours={"shard_weight": count_labels}),
    "no weight at all": Case(
        IgnoresLabels,
        lambda: [(x, np.int32(0)) for x, _ in labelled()],
        prepare=with_hooks(chainer.optimizer_hooks.WeightDecay(0.1)),
        ours={"shard_weight": count_labels},
    ),
    "micro-batches": Case(
        Branching, lambda: one_outlier(3), batch_size=11, ours={"micro_batch": 2}
    ),
    "micro-batches and spectral normalisation": Case(
        lambda: spectral(lazy=False), ours={"micro_batch": 1}
    ),
    "lazy with a gradient penalty": Case(lambda: Penalised(lazy=True)),
    "lazy with a counter": Case(lambda: Counting(lazy=True)),
    "assigned result": Case(Masked, between=assign_computed_mask),
    "overlap": Case(Shared, ours={"overlap": True}),
    "loss scale": Case(shared=lambda _: {"loss_scale": 128}),
    "stock extensions": Case(lambda: L.Classifier(Mlp()), extend=stock_extensions),
    "batchnorm": Case(with_batchnorm, ours=SYNC),
    "batchnorm in a conv net": Case(convolutional, batch_size=3, ours=SYNC),
    "lazy batchnorm": Case(lambda: with_batchnorm(None, axis=0, use_beta=False), ours=SYNC),
    "batchnorm at weight 0": Case(
        NoGraphWithoutLabels, labels_in_front, ours=SYNC | {"shard_weight": count_labels}
    ),
}
