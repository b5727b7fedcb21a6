"""Train a character-level LSTM to tell the sentiment of texts, or any other label.

    python examples/text/train.py --data reviews.jsonl --devices 0,1

Each line of the file is a record such as {"text": "Loved it", "label": "positive"}.
"""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import reviews

import chainer_mgpu as mgpu
from chainer_mgpu import experiment


class CharacterLSTM(chainer.Chain):
    """Gives (B, n_class) logits for a list of int32 arrays of any lengths, with no padding."""

    def __init__(self, n_codes, n_units, n_class):
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(n_codes, 32)
            self.lstm = L.NStepLSTM(1, 32, n_units, dropout=0)
            self.fc = L.Linear(n_units, n_class)

    def forward(self, texts):
        ends = np.cumsum([len(text) for text in texts])
        embedded = F.split_axis(self.embed(self.xp.concatenate(texts)), ends[:-1], axis=0)
        last_state, _, _ = self.lstm(None, None, embedded)
        return self.fc(last_state[0])


@chainer.dataset.converter()
def ragged(shard, device):
    """Sends one device its examples. The texts stay a list, so each keeps its own length."""
    texts, labels = zip(*shard, strict=True)
    return [device.send(text) for text in texts], device.send(np.array(labels, np.int32))


def main():
    parser = experiment.ArgumentParser(__doc__)
    experiment.add_training_flags(parser, ["lstm"], "a JSON Lines file")
    experiment.add_report_flags(parser)
    add, count = parser.add_argument_group("texts").add_argument, experiment.whole_number()
    add(
        "--val-data",
        type=experiment.path,
        metavar="FILE",
        help="(default: a fixed tenth of --data)",
    )
    add("--text-key", default="text", metavar="KEY", help="(default: text)")
    add("--label-key", default="label", metavar="KEY", help="(default: label)")
    add("--max-length", type=count, default=400, metavar="N", help="characters to read (400)")
    add("--units", type=experiment.whole_number(1, 4096), default=64, metavar="N", help="(64)")
    args = parser.parse_args()
    experiment.fill_defaults(args, model="lstm", batchsize=64, epoch=5, lr=0.01)
    run = experiment.Run(args, data_name="reviews")

    path = (
        args.data or run.generate_data(reviews.write_reviews, "made-up reviews") / "reviews.jsonl"
    )
    options = args.text_key, args.label_key, args.max_length
    alphabet = run.saved_settings.get("alphabet")  # a resumed run keeps it, whatever the data
    train, val, alphabet, label_names = reviews.load(
        path, args.val_data, *options, alphabet=alphabet
    )
    train, val = run.track_data(train, val)

    net = CharacterLSTM(len(alphabet) + 1, args.units, len(label_names))
    model = L.Classifier(net)
    optimizer = chainer.optimizers.Adam()
    run.setup_optimizer(optimizer, model)
    optimizer.add_hook(chainer.optimizer_hooks.GradientClipping(5))

    updater = mgpu.ParallelUpdater(
        run.train_iterator(train), optimizer, ragged, **run.updater_options
    )
    schedule = experiment.Schedule.from_flags(args, len(train))
    trainer = run.make_trainer(updater, schedule)
    # The last batch of a validation is short. Each example still counts once.
    evaluator = mgpu.Evaluator(run.val_iterator(val), model, ragged, comm=run.comm)
    trainer.extend(evaluator, trigger=schedule.is_time_to_validate)

    losses = ["main/loss", "validation/main/loss"]
    accuracies = ["main/accuracy", "validation/main/accuracy"]
    run.add_reports(
        trainer,
        net,
        columns=losses + accuracies,
        plots={"loss.png": losses, "accuracy.png": accuracies},
        best="validation/main/accuracy",
        summary={
            "data": f"{path}: {len(train)} to train on, {len(val)} to validate",
            "model": f"{args.units} LSTM units, {len(alphabet)} characters, "
            f"{len(label_names)} labels",
        },
        settings={"label_names": label_names, "alphabet": alphabet},
        unit="texts",
        patience=args.patience,
        tensorboard=args.tensorboard,
    )
    run.add_checkpointer(trainer)
    run.train(trainer)


if __name__ == "__main__":
    experiment.main(main)
