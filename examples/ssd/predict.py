"""Find objects in pictures with a trained detector.

    python examples/ssd/predict.py result/my-pictures-ssd-resnet18 new-photos one-more.jpg

It draws the boxes on a copy of each picture, and writes them all as COCO JSON.
"""

import functools

from tqdm import tqdm

import chainer_mgpu as mgpu
from chainer_mgpu import detection, experiment
from chainer_mgpu.data.images import find_images
from chainer_mgpu.detection.picture_files import PictureFiles
from chainer_mgpu.detection.prediction import as_coco, predict_and_draw
from chainer_mgpu.experiment.outputs import folder_of, make_folder, write_json


def main():
    parser = experiment.ArgumentParser(__doc__)
    experiment.add_inference_flags(parser, batchsize=8)
    add, share = parser.add_argument, experiment.real_number(0, 1)
    add("pictures", type=experiment.path, nargs="+", help="files or folders")
    add("--score-thresh", "--threshold", type=share, default=0.5, help="lowest score (0.5)")
    add("--nms-thresh", type=share, default=0.45, help="IoU from which boxes merge (0.45)")
    add("--out", "-o", type=experiment.path, metavar="DIR", help="(default: <result>/predictions)")
    args = parser.parse_intermixed_args()
    devices = experiment.find_devices(args)
    model, settings = detection.load_model(args.result, args.best)
    model.score_thresh, model.nms_thresh = args.score_thresh, args.nms_thresh

    paths = find_images(args.pictures)
    out = make_folder(args.out or folder_of(args.result) / "predictions")
    pictures = PictureFiles(paths, out)
    predict = functools.partial(predict_and_draw, settings["label_names"])
    predictions, errors = [], []
    with (
        mgpu.PrefetchIterator(
            pictures, args.batchsize, repeat=False, shuffle=False, n_workers=args.workers
        ) as iterator,
        mgpu.Replicas(model, devices) as replicas,
        tqdm(total=len(paths), unit=" pictures", disable=None) as bar,
    ):
        for batch in iterator:
            errors += [picture.pixels for picture in batch if isinstance(picture.pixels, str)]
            readable = [picture for picture in batch if not isinstance(picture.pixels, str)]
            for shard in replicas.map(predict, readable) if readable else ():
                predictions += shard
            bar.update(len(batch))

    write_json(out / "predictions.json", as_coco(predictions, settings["label_names"]))
    n_object = sum(len(prediction.found.label) for prediction in predictions)
    print(f"Found {n_object} objects in {len(predictions)} pictures. The results are in {out}.")
    if errors:
        heading = f"{len(errors)} of {len(paths)} pictures were left out:"
        raise mgpu.InputError("\n".join([heading, *errors]))


if __name__ == "__main__":
    experiment.main(main)
