"""Find objects in pictures with a trained detector.

    python examples/ssd/predict.py result/my-pictures-ssd-resnet18 new-photos one-more.jpg

It draws the boxes on a copy of each picture, and writes them all as COCO JSON.
"""

import functools

from tqdm import tqdm

import chainer_mgpu as mgpu
from chainer_mgpu import detection, experiment
from chainer_mgpu.data.images import find_images
from chainer_mgpu.detection import pictures
from chainer_mgpu.experiment.outputs import folder_of, make_folder, write_json


def main():
    parser = experiment.ArgumentParser(__doc__)
    experiment.add_inference_flags(parser, batchsize=8)
    add, share = parser.add_argument, experiment.real_number(0, 1)
    add("pictures", nargs="+", help="files or folders")
    add("--score-thresh", "--threshold", type=share, default=0.5, help="lowest score (0.5)")
    add("--nms-thresh", type=share, default=0.45, help="IoU from which boxes merge (0.45)")
    add("--out", "-o", metavar="DIR", help="(default: <result>/predictions)")
    args = parser.parse_intermixed_args()
    devices = experiment.find_devices(args)
    model, settings = detection.load_model(args.result, args.best)
    model.score_thresh, model.nms_thresh = args.score_thresh, args.nms_thresh

    paths = find_images(args.pictures)
    out = make_folder(args.out or folder_of(args.result) / "predictions")
    jobs = list(zip(paths, pictures.name_drawings(paths, out), strict=True))
    predict = functools.partial(pictures.predict_files, settings["label_names"])
    results = []
    with mgpu.Replicas(model, devices) as replicas, tqdm(total=len(jobs), disable=None) as bar:
        for start in range(0, len(jobs), args.batchsize):
            for shard in replicas.map(predict, jobs[start : start + args.batchsize]):
                results += shard
                bar.update(len(shard))

    done = [result for result in results if isinstance(result, pictures.Prediction)]
    write_json(out / "predictions.json", pictures.as_coco(done, settings["label_names"]))
    n_object = sum(len(prediction.found.label) for prediction in done)
    print(f"Found {n_object} objects in {len(done)} pictures. See {out} and its predictions.json.")
    errors = [str(result) for result in results if isinstance(result, mgpu.InputError)]
    if errors:
        raise mgpu.InputError("\n".join([f"{len(errors)} pictures were left out:", *errors]))


if __name__ == "__main__":
    experiment.main(main)
