"""The step of the search: two optimizers over one model, with ``Replicas`` for each gradient."""

import chainer
from chainer import training

MOMENTUM, WEIGHT_DECAY = 0.9, 3e-4


class SearchUpdater(training.StandardUpdater):
    """Takes iterators and optimizers named ``main`` (the weights) and ``architecture``."""

    def __init__(self, iterators, optimizers, replicas, unrolled, final_drop_path_rate, n_epochs):
        super().__init__(iterators, optimizers)
        self.replicas = replicas
        self.unrolled = unrolled
        self.drop_path_step = final_drop_path_rate / max(n_epochs - 1, 1)

    def update_core(self):
        replicas = self.replicas
        replicas.model.predictor.drop_path_rate = self.drop_path_step * self.epoch
        with replicas.timing("data"):
            train, held_out = (next(self.get_iterator(name)) for name in ("main", "architecture"))

        if self.unrolled:
            self.unrolled_backward(train, held_out)
        else:
            replicas.backward(held_out)
        with replicas.timing("update"):
            self.get_optimizer("architecture").update()

        replicas.backward(train)  # what this reports replaces the reports of the passes above
        with replicas.timing("update"):
            self.get_optimizer("main").update()

    def unrolled_backward(self, train, held_out):
        """The architecture's gradient through one step of the weights, by finite differences."""
        replicas, lr = self.replicas, self.get_optimizer("main").lr
        alpha = replicas.model.predictor.architecture.alpha
        weights = list(replicas.model.params())
        originals = [weight.array for weight in weights]

        def backward_at(offsets, scale, batch):
            for weight, original, offset in zip(weights, originals, offsets, strict=True):
                weight.array = original + scale * offset
            replicas.backward(batch)
            return alpha.grad

        with chainer.using_device(alpha.device):
            replicas.backward(train)
            steps = [
                MOMENTUM * (w.update_rule.state or {"v": 0})["v"]
                - lr * (w.grad + WEIGHT_DECAY * w.array)
                for w in weights
            ]
            direct = backward_at(steps, 1, held_out)
            direction = [weight.grad for weight in weights]
            radius = 0.01 / float(sum((part * part).sum() for part in direction)) ** 0.5
            change = backward_at(direction, radius, train) - backward_at(direction, -radius, train)
            alpha.grad = direct - lr * change / (2 * radius)
        for weight, original in zip(weights, originals, strict=True):
            weight.array = original

    def serialize(self, serializer):
        super().serialize(serializer)
        self.replicas.serialize(serializer["replicas"])

    def finalize(self):
        self.replicas.close()
        super().finalize()
