"""The networks of scaling.py, in Chainer and in PyTorch."""

import numpy as np

N_TINY_LINKS = 5000
BATCH = {"conv": 32, "tiny": 8, "mlp": 100}
SHAPE = {"conv": (3, 32, 32), "tiny": (4,), "mlp": (784,)}


def examples(name, n):
    random = np.random.RandomState(0)
    return [(random.randn(*SHAPE[name]).astype(np.float32), np.int32(i % 4)) for i in range(n)]


def chainer_model(name):
    import chainer
    import chainer.functions as F
    import chainer.links as L

    class Net(chainer.ChainList):
        def forward(self, x):
            for link in self[:-1]:
                x = link(x) if name == "tiny" else F.relu(link(x))
            return self[-1](x)

    if name == "conv":
        sizes = [(3, 32, 1), (32, 64, 2), (64, 64, 2)]
        links = [
            *(L.Convolution2D(a, b, 3, stride, 1) for a, b, stride in sizes),
            L.Linear(4096, 10),
        ]
    elif name == "mlp":
        links = [L.Linear(784, 1000), L.Linear(1000, 1000), L.Linear(1000, 10)]
    else:
        links = [L.Linear(4, 4, initialW=np.eye(4)) for _ in range(N_TINY_LINKS)]
    return L.Classifier(Net(*links))


def chainer_updater(name, n_replicas, kind, **options):
    import chainer

    batch = BATCH[name] * n_replicas
    iterator = chainer.iterators.SerialIterator(examples(name, batch), batch, shuffle=False)
    optimizer = chainer.optimizers.MomentumSGD(1e-7).setup(chainer_model(name))
    return kind(iterator, optimizer, **options)


def torch_step(distributed):
    import torch
    from torch import nn

    torch.set_num_threads(1)
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, 1, 1), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(4096, 10)),
    )
    if distributed:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-7, momentum=0.9)
    imgs, labels = zip(*examples("conv", BATCH["conv"]), strict=True)

    def step():
        optimizer.zero_grad()
        x, t = torch.from_numpy(np.stack(imgs)), torch.tensor(np.int64(labels))
        nn.functional.cross_entropy(model(x), t).backward()
        optimizer.step()

    return step
