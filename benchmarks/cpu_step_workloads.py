"""The steps of cpu_step.py, in Chainer and in PyTorch."""

import numpy as np
import scaling_workloads

# The batch's size and the pictures'. "conv" is the network of scaling.py.
WORK = {
    "resnet18": (32, 224),
    "resnet18-8": (8, 224),
    "fine-tuning": (4, 192),
    "vgg": (32, 32),
    "conv": None,
}
VGG_WIDTHS = (32, 64, 128)  # each has two 3x3 convolutions with BatchNorm, and max pooling
N_CLASSES = 10


def batch(work):
    n, size = WORK[work]
    pictures = np.random.RandomState(0).randint(256, size=(n, 3, size, size)).astype(np.float32)
    return pictures, np.arange(n, dtype=np.int32) % N_CLASSES


def chainer_step(work):
    import chainer
    import chainer.functions as F
    import chainer.links as L

    from chainer_mgpu.pretrained import ResNet18

    if work == "conv":
        return scaling_workloads.chainer_updater(work, 1, chainer.training.StandardUpdater).update
    if work == "vgg":
        model = chainer.Sequential()
        for width in VGG_WIDTHS:
            for _ in range(2):
                conv = L.Convolution2D(None, width, 3, pad=1, nobias=True)
                model.extend(chainer.Sequential(conv, L.BatchNormalization(width), F.relu))
            model.append(lambda h: F.max_pooling_2d(h, 2))
        model.append(L.Linear(None, N_CLASSES))
    else:
        model = ResNet18(N_CLASSES)
        for link in model.links():
            if isinstance(link, L.BatchNormalization):
                link.gamma.array[:] = 1  # as in PyTorch; zeros would empty half of the gradients
    if work == "fine-tuning":
        optimizer = chainer.optimizers.AdamW(1e-6, weight_decay_rate=1e-7).setup(model)
        model.freeze(3)
    else:
        optimizer = chainer.optimizers.MomentumSGD(1e-6).setup(model)
    pictures, labels = batch(work)
    return lambda: optimizer.update(lambda: F.softmax_cross_entropy(model(pictures), labels))


def torch_step(work):
    import torch
    from torch import nn

    if work == "conv":
        return scaling_workloads.torch_step(distributed=False)

    def conv_bn(n_in, n_out, size, stride=1):
        conv = nn.Conv2d(n_in, n_out, size, stride, size // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(n_out))

    class Block(nn.Module):
        def __init__(self, n_in, n_out):
            super().__init__()
            self.first = conv_bn(n_in, n_out, 3, n_out // n_in)
            self.second = conv_bn(n_out, n_out, 3)
            self.shortcut = nn.Identity() if n_in == n_out else conv_bn(n_in, n_out, 1, 2)

        def forward(self, x):
            return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()

    if work == "vgg":
        model = nn.Sequential()
        for n_in, width in zip((3, *VGG_WIDTHS), VGG_WIDTHS, strict=False):
            model.extend([conv_bn(n_in, width, 3), nn.ReLU(True)])
            model.extend([conv_bn(width, width, 3), nn.ReLU(True), nn.MaxPool2d(2)])
        model.extend([nn.Flatten(), nn.Linear(2048, N_CLASSES)])
    else:
        model = nn.Sequential(conv_bn(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        for n_in, n_out in ((64, 64), (64, 128), (128, 256), (256, 512)):
            model.append(nn.Sequential(Block(n_in, n_out), Block(n_out, n_out)))
        model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, N_CLASSES)])
    if work == "fine-tuning":
        model[:5].requires_grad_(False).eval()  # up to layer2
        optimizer = torch.optim.AdamW(model[5:].parameters(), 1e-6)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 1e-6, momentum=0.9)
    pictures, labels = map(torch.from_numpy, batch(work))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model((pictures - 115) / 58), labels.long()).backward()
        optimizer.step()

    return step
