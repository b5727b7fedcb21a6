"""A part of on_a_card.py: the images a second of one network in one framework, as JSON.

Its arguments are the framework (chainer, eager for that without replay, or torch), the network, the
precision, the GPU, the batch size and the seconds to measure for. A step stacks a batch on the
host, uploads it, and ends with momentum SGD.
"""

import functools
import json
import sys
import time

import numpy as np

N_CLASSES = 20
N_WARM_UP_STEPS = 6  # kernels are compiled, algorithms are timed and a step is recorded in these
SAID = {}


def chainer_step(name, mixed, card, batchsize, replay):
    """Returns the step, a function that waits for the GPU, and the number of parameters."""
    import chainer

    import chainer_mgpu as mgpu
    from chainer_mgpu import classification, detection
    from chainer_mgpu._cuda.tuning import choose_kernels

    choose_kernels()
    if mixed:
        chainer.global_config.dtype = chainer.mixed16
    random = np.random.RandomState(0)
    if name.startswith("ssd"):
        net = detection.build_model(name, N_CLASSES)
        model, shard_weight = detection.MultiboxTrainChain(net), detection.count_positives
        img = random.randn(3, net.insize, net.insize).astype(np.float32)
        bbox = np.array([[0.2, 0.2, 0.7, 0.8]], np.float32) * net.insize
        example = (img, *net.coder.encode(bbox, np.zeros(1, np.int32)))
    else:
        model = chainer.links.Classifier(classification.build_model(name, N_CLASSES))
        shard_weight = None
        example = random.randint(256, size=(3, 224, 224), dtype=np.uint8), np.int32(0)

    optimizer = chainer.optimizers.MomentumSGD(1e-6).setup(model)
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(5e-4))
    if mixed:
        optimizer.use_fp32_update()
        optimizer.loss_scaling()
    iterator = chainer.iterators.SerialIterator([example] * batchsize, batchsize, shuffle=False)
    updater = mgpu.ParallelUpdater(
        iterator, optimizer, devices=[card], shard_weight=shard_weight, replay=replay
    )

    def step():
        updater.update()
        SAID["replay"] = updater.replicas.stepper.supervisor.replay.sentence

    return step, chainer.get_device(card).device.synchronize, model.count_params()


def main():
    framework, name, precision, card, batchsize, seconds = sys.argv[1:]
    if framework == "torch":
        from benchmarks.on_a_card_torch import torch_step as make_step
    else:
        make_step = functools.partial(chainer_step, replay=framework != "eager" and "auto")
    step, wait, n_parameters = make_step(name, precision == "mixed", int(card), int(batchsize))
    for _ in range(N_WARM_UP_STEPS):
        step()
    wait()

    n_steps, start = 0, time.perf_counter()
    while n_steps == 0 or time.perf_counter() - start < float(seconds):
        step()
        n_steps += 1
    wait()
    rate = n_steps * int(batchsize) / (time.perf_counter() - start)
    print(json.dumps({"rate": rate, "parameters": n_parameters, **SAID}))


if __name__ == "__main__":
    main()
