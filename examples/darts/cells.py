"""A small search space in the manner of DARTS (Liu, Simonyan and Yang, 2019).

Every edge of a cell is a weighted mix of all operations. The weights of the mix are learned too.
"""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

N_NODES = 3
EDGES = [(source, node) for node in range(1, N_NODES + 1) for source in range(node)]
OPERATIONS = ["conv 3x3", "dilated conv 3x3", "max pool 3x3", "skip", "none"]


class Conv(chainer.Chain):
    """GroupNormalization, unlike BatchNorm, treats an example alike in any shard."""

    def __init__(self, n_in, n_out, stride=1, dilate=1):
        super().__init__()
        with self.init_scope():
            self.conv = L.Convolution2D(n_in, n_out, 3, stride, dilate, nobias=True, dilate=dilate)
            self.norm = L.GroupNormalization(2, n_out)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)))


class Edge(chainer.ChainList):
    def __init__(self, width):
        super().__init__(Conv(width, width), Conv(width, width, dilate=2))

    def forward(self, x, mix):
        outputs = [self[0](x), self[1](x), F.max_pooling_2d(x, 3, 1, 1), x]  # "none" adds nothing
        return sum(mix[i] * output for i, output in enumerate(outputs))


class Network(chainer.Chain):
    """Takes ``(B, 3, H, W)`` pictures and, to drop paths, ``(B, len(EDGES))`` uniform numbers."""

    def __init__(self, n_class, width=8):
        super().__init__()
        with self.init_scope():
            self.stem = chainer.Sequential(Conv(3, width, stride=2), Conv(width, width, stride=2))
            self.cell = chainer.ChainList(*(Edge(width) for _ in EDGES))
            self.head = Conv(N_NODES * width, 4 * width, stride=2)
            self.fc = L.Linear(4 * width, n_class)
        # Outside init_scope, so the optimizer of the weights leaves it alone. Replicas finds it.
        self.architecture = chainer.Link()
        self.architecture.add_param("alpha", (len(EDGES), len(OPERATIONS)), initializer=0)
        self.add_persistent("drop_path_rate", 0.0)  # a plain attribute, but for being saved

    def forward(self, imgs, chances):
        mixes = F.softmax(self.architecture.alpha)
        kept = (chances >= self.drop_path_rate) / np.float32(1 - self.drop_path_rate)
        nodes = [self.stem(imgs.astype(np.float32) / 128 - 1), *[0] * N_NODES]
        for i, (source, node) in enumerate(EDGES):
            path = self.cell[i](nodes[source], mixes[i])
            if chainer.config.train:
                path *= kept[:, i, None, None, None]
            nodes[node] += path
        return self.fc(F.mean(self.head(F.concat(nodes[1:])), axis=(2, 3)))

    def describe_cell(self):
        """For each node, the two strongest incoming edges, each with its strongest operation."""
        mixes = F.softmax(chainer.backend.CpuDevice().send(self.architecture.alpha.array)).array
        strengths, choices = mixes[:, :-1].max(axis=1), mixes[:, :-1].argmax(axis=1)
        lines = []
        for node in range(1, N_NODES + 1):
            incoming = [i for i, edge in enumerate(EDGES) if edge[1] == node]
            best = sorted(sorted(incoming, key=lambda i: -strengths[i])[:2])
            terms = [f"{OPERATIONS[choices[i]]}(node {EDGES[i][0]})" for i in best]
            lines.append(f"node {node} = {' + '.join(terms)}")
        return "\n".join(lines)


def with_chances(example):
    """The chances travel with the example, so any number of devices drops the same paths."""
    img, label = example
    return img, np.random.rand(len(EDGES)).astype(np.float32), label
