"""Classify pictures with a trained model.

    python examples/classifier/predict.py result/photos-resnet18 new-photos one-more.jpg

It prints each picture's class and probability, and writes the likeliest classes as JSON.
"""

import numpy as np

import chainer_mgpu as mgpu
from chainer_mgpu import classification, experiment
from chainer_mgpu.classification.metrics import log_softmax
from chainer_mgpu.data.images import find_images, read_pixels
from chainer_mgpu.experiment.outputs import folder_of, make_folder, write_json


class Pictures:
    """Yields each file as the network's input, or the reason why it cannot be read."""

    def __init__(self, paths, size):
        self.paths = paths
        self.size = size

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        try:
            return classification.resize(read_pixels(self.paths[i]), self.size)
        except mgpu.InputError as error:
            return str(error)


def main():
    parser = experiment.ArgumentParser(__doc__)
    experiment.add_inference_flags(parser)
    add = parser.add_argument
    add("pictures", type=experiment.path, nargs="+", help="files or folders")
    add("--top", type=experiment.whole_number(), default=5, metavar="N", help="classes to keep (5)")
    add(
        "--out",
        "-o",
        type=experiment.path,
        metavar="DIR",
        help="for predictions.json (default: <result>/predictions)",
    )
    args = parser.parse_intermixed_args()
    devices = experiment.find_devices(args)
    net, settings = classification.load_model(args.result, args.best)
    paths = find_images(args.pictures)
    out = make_folder(args.out or folder_of(args.result) / "predictions")

    def describe(logits):
        probabilities = np.exp(log_softmax(logits[None])[0])
        likeliest = np.argsort(-probabilities, kind="stable")[: args.top]
        top = {settings["label_names"][i]: round(float(probabilities[i]), 6) for i in likeliest}
        name = next(iter(top))
        return {"class": name, "probability": top[name], "top": top}

    rows = []
    pictures = Pictures(paths, settings["size"])
    with (
        mgpu.PrefetchIterator(
            pictures, args.batchsize, repeat=False, shuffle=False, n_workers=args.workers
        ) as iterator,
        mgpu.Replicas(net, devices) as replicas,
    ):
        for batch in iterator:
            imgs = [img for img in batch if not isinstance(img, str)]
            shards = replicas.map(classification.logits_of, imgs) if imgs else []
            logits = (row for shard in shards for row in shard)
            for img in batch:
                row = {"error": img} if isinstance(img, str) else describe(next(logits))
                rows.append({"path": str(paths[len(rows)]), **row})
                if "class" in row:
                    print("{path}\t{class}\t{probability:.3f}".format_map(rows[-1]))

    write_json(out / "predictions.json", rows)
    errors = [row["error"] for row in rows if "error" in row]
    if errors:
        raise mgpu.InputError(
            f"{errors[0]} In all, {len(errors)} of {len(rows)} pictures could not be read; "
            f"{out / 'predictions.json'} lists them and holds the results of the others."
        )
    print(f"Wrote {out / 'predictions.json'}.")


if __name__ == "__main__":
    experiment.main(main)
