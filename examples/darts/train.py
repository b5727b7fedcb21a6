"""Search for a convolutional cell by gradient descent, on several devices.

    python examples/darts/train.py --data photos --devices 0,1 --unrolled

Half of the training pictures teach the weights, and the other half the architecture.
"""

import math
from pathlib import Path

import cells
import chainer
import search

import chainer_mgpu as mgpu
from chainer_mgpu import classification, experiment


def parse_args():
    parser = experiment.ArgumentParser(__doc__)
    experiment.add_training_flags(parser, ["darts"], "a folder of classes")
    experiment.add_report_flags(parser)
    add = parser.add_argument_group("search").add_argument
    add("--train-split", default="train", metavar="NAME", help="(default: train)")
    add("--val-split", default="val", metavar="NAME", help="(default: val)")
    add("--size", type=experiment.whole_number(16, 512), default=32, help="(default: 32 pixels)")
    add("--unrolled", action="store_true", help="the second-order gradient, at five passes a step")
    add(
        "--drop-path",
        type=experiment.real_number(0, 0.9),
        default=0.2,
        help="the last epoch's (0.2)",
    )
    args = parser.parse_args()
    if args.mpi or args.mixed_precision:
        parser.error("this loop has no --mpi or --mixed-precision; examples/classifier/ has both")
    experiment.fill_defaults(args, model="darts", batchsize=32, epoch=20, lr=0.1)
    return args


def main():
    args = parse_args()
    run = experiment.Run(args)

    root = args.data or run.generate_data(classification.write_shapes, "a small set of shapes")
    train = mgpu.datasets.ClassificationDataset(root, args.train_split)
    label_names = train.label_names
    val = mgpu.datasets.ClassificationDataset(root, args.val_split)
    train, val = run.track_data(train, val)
    train, val = (
        chainer.datasets.TransformDataset(
            classification.ResizedDataset(part, args.size, augment, label_names), cells.with_chances
        )
        for part, augment in ((train, "full"), (val, "none"))
    )
    halves = chainer.datasets.split_dataset_random(train, len(train) // 2, seed=args.seed)
    schedule = experiment.Schedule.from_flags(args, len(halves[0]))

    net = cells.Network(len(label_names))
    model = chainer.links.Classifier(net)
    weights = chainer.optimizers.MomentumSGD(args.lr, search.MOMENTUM).setup(model)
    weights.add_hook(chainer.optimizer_hooks.GradientClipping(5))
    weights.add_hook(chainer.optimizer_hooks.WeightDecay(search.WEIGHT_DECAY))
    architecture = chainer.optimizers.Adam(3e-3, beta1=0.5).setup(net.architecture)

    updater = search.SearchUpdater(
        {"main": run.train_iterator(halves[0]), "architecture": run.train_iterator(halves[1])},
        {"main": weights, "architecture": architecture},
        mgpu.Replicas(model, **run.updater_options),
        args.unrolled,
        args.drop_path,
        n_epochs=math.ceil(schedule.iteration * args.batchsize / len(halves[0])),
    )
    trainer = run.make_trainer(updater, schedule)
    evaluator = mgpu.Evaluator(run.val_iterator(val), model)
    trainer.extend(evaluator, trigger=schedule.is_time_to_validate)
    trainer.extend(
        chainer.training.extensions.observe_value("drop_path", lambda _: net.drop_path_rate),
        trigger=(1, "iteration"),
    )

    accuracies = ["main/accuracy", "validation/main/accuracy"]
    run.add_reports(
        trainer,
        chainer.Chain(network=net, architecture=net.architecture),
        columns=["drop_path", "main/loss", *accuracies],
        plots={"loss.png": ["main/loss", "validation/main/loss"], "accuracy.png": accuracies},
        best="validation/main/accuracy",
        summary={"data": f"{root}: {len(train)} to search on, {len(val)} to validate"},
        settings={"label_names": label_names},
        patience=args.patience,
        tensorboard=args.tensorboard,
    )
    run.add_checkpointer(trainer)
    run.train(trainer)

    Path(args.out, "cell.txt").write_text(net.describe_cell() + "\n", encoding="utf-8")
    print(f"\nThe cell, with node 0 as its input:\n{net.describe_cell()}")


if __name__ == "__main__":
    experiment.main(main)
