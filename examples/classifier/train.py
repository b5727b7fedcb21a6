"""Train an image classifier on a folder that has one sub-folder for each class.

    python examples/classifier/train.py --data photos --devices 0,1

Run the same command again to resume. With no --data, a small CNN learns generated shapes.
"""

import math

import chainer
import numpy as np

import chainer_mgpu as mgpu
from chainer_mgpu import classification, experiment


def parse_args():
    parser = experiment.ArgumentParser(__doc__)
    experiment.add_training_flags(parser, ["resnet18", "resnet50", "cnn"], "a folder of classes")
    experiment.add_image_flags(parser)
    experiment.add_pixel_range_flag(parser)
    experiment.add_network_flag(parser)
    experiment.add_transform_flag(parser)
    experiment.add_report_flags(parser)
    add = parser.add_argument_group("recipe").add_argument
    add("--optimizer", choices=["adam", "sgd"], help="(default: sgd for a ResNet from scratch)")
    add(
        "--freeze",
        type=experiment.whole_number(0, 5),
        metavar="N",
        help="ResNet stages to keep fixed: 1 is the stem, 5 all but the class layer "
        "(default: 2 when pretrained)",
    )
    add(
        "--augment",
        choices=["full", "no-flip", "none"],
        default="full",
        help="random crops, light and flips (default: full)",
    )
    add(
        "--balance",
        choices=["none", "sampling", "weights"],
        default="none",
        help="make rare classes count as much as common ones (default: none)",
    )
    args = parser.parse_args()

    if args.network:  # --model then chooses only the recipe
        if args.freeze:
            parser.error("--freeze is for the built-in ResNets, not for a --network")
        experiment.fill_defaults(args, model="cnn", freeze=0)
    experiment.fill_defaults(args, model="cnn" if args.data is None else "resnet18", batchsize=32)
    if args.model == "cnn":
        if args.freeze:
            parser.error("--freeze is for the ResNets, not for --model cnn")
        experiment.fill_defaults(args, size=64, pretrained="none", epoch=20, optimizer="adam")
    experiment.fill_defaults(args, size=224, pretrained="imagenet")
    if args.pretrained == "none":
        if args.freeze:
            parser.error("--freeze would keep random weights, as nothing is --pretrained")
        experiment.fill_defaults(args, epoch=90, optimizer="sgd")
    elif args.model != "cnn":
        experiment.fill_defaults(args, epoch=10, optimizer="adam", freeze=2)

    # The rate follows the batch: in proportion for SGD, by the square root for Adam.
    if args.optimizer == "sgd":
        experiment.fill_defaults(args, lr=0.1 * args.batchsize / 256)
    else:
        base = 3e-3 if args.pretrained == "none" or args.freeze == 5 else 1e-3
        experiment.fill_defaults(args, lr=base * math.sqrt(args.batchsize / 32))
    return args


def main():
    args = parse_args()
    run = experiment.Run(args)

    root = args.data or run.generate_data(classification.write_shapes, "a small set of shapes")
    train, val = (
        mgpu.datasets.ClassificationDataset(root, split, pixel_range=args.pixel_range)
        for split in (args.train_split, args.val_split)
    )
    mgpu.datasets.check_for_training(train, val)
    train, val = run.track_data(train, val)
    transform = experiment.load_function(args.transform)
    train = classification.ResizedDataset(train, args.size, args.augment, transform=transform)
    label_names = train.label_names
    val = classification.ResizedDataset(val, args.size, label_names=label_names)
    counts = np.bincount(train.labels, minlength=len(label_names))

    network = experiment.load_function(args.network)
    net = classification.build_model(args.model, len(label_names), args.size, network=network)
    weights = "random weights"
    if run.has_weights:
        weights = "weights from the checkpoint"
    elif args.pretrained != "none":
        reset = classification.load_pretrained(net, args.pretrained, label_names)
        weights = f"weights from {args.pretrained}, layers reset: {', '.join(reset) or 'none'}"
    class_weight = None
    if args.balance == "weights":
        class_weight = classification.balancing_weights(train.labels, len(label_names))
    model = classification.WeightedClassifier(net, class_weight)

    if args.optimizer == "adam":
        optimizer = chainer.optimizers.Adam()
    else:
        optimizer = chainer.optimizers.MomentumSGD()
    run.setup_optimizer(optimizer, model)
    for param in model.params():
        if args.optimizer == "sgd" and param.name not in ("beta", "gamma"):
            param.update_rule.add_hook(chainer.optimizer_hooks.WeightDecay(1e-4))
    if args.freeze:
        net.freeze(args.freeze)
        weights += f", {args.freeze} of 5 stages frozen"

    train_iter = run.train_iterator(train, train.labels if args.balance == "sampling" else None)
    updater = mgpu.ParallelUpdater(
        train_iter, optimizer, shard_weight=model.shard_weight, **run.updater_options
    )
    schedule = experiment.Schedule.from_flags(args, len(train), warmup=5 / 90)
    trainer = run.make_trainer(updater, schedule)
    evaluator = classification.ClassificationEvaluator(run.val_iterator(val), net, comm=run.comm)
    trainer.extend(evaluator, trigger=schedule.is_time_to_validate)

    accuracy, balanced = "validation/main/accuracy", "validation/main/balanced_accuracy"
    run.add_reports(
        trainer,
        net,
        columns=["main/loss", "main/accuracy", accuracy, balanced],
        plots={
            "loss.png": ["main/loss", "validation/main/loss"],
            "accuracy.png": ["main/accuracy", accuracy, balanced],
        },
        best=accuracy if args.balance == "none" else balanced,
        summary={
            "data": f"{root}: {len(train)} to train on, {len(val)} to validate",
            "classes": f"{len(counts)}, with {counts.min()} to {counts.max()} training pictures "
            f"each (--balance {args.balance})",
            "model": f"{args.network or args.model} at {args.size} px, {weights}",
        },
        settings={"label_names": label_names},
        patience=args.patience,
        tensorboard=args.tensorboard,
    )
    run.add_checkpointer(trainer)
    run.train(trainer)


if __name__ == "__main__":
    experiment.main(main)
