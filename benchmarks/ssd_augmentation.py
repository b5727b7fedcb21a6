"""Time SSD300's augmentation and box encoding beside ChainerCV's, on one core.

    python benchmarks/ssd_augmentation.py ../shared/data/bccd

Both read each picture from its file. They take turns, so that both see the same machine.
"""

import argparse
import random
import time

import cv2
import numpy as np
from chainercv import transforms
from chainercv.links.model import ssd
from chainercv.utils import read_image

import chainer_mgpu as mgpu


def chainercv_example(dataset, model, i):
    img, size = read_image(dataset.path(i)), (model.insize, model.insize)
    bbox, label, _ = dataset.annotation(i)
    img = ssd.random_distort(img)
    if random.randrange(2):
        img, drawn = transforms.random_expand(img, fill=model.mean, return_param=True)
        bbox = transforms.translate_bbox(bbox, drawn["y_offset"], drawn["x_offset"])
    img, drawn = ssd.random_crop_with_bbox_constraints(img, bbox, return_param=True)
    bbox, kept = transforms.crop_bbox(bbox, drawn["y_slice"], drawn["x_slice"], False, True)
    bbox = transforms.resize_bbox(bbox, img.shape[1:], size)
    img = ssd.resize_with_random_interpolation(img, size)
    img, drawn = transforms.random_flip(img, x_random=True, return_param=True)
    bbox = transforms.flip_bbox(bbox, size, x_flip=drawn["x_flip"])
    return img - model.mean.astype(np.float32), *model.coder.encode(bbox, label[kept["index"]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    random.seed(0)
    np.random.seed(0)
    dataset = mgpu.datasets.DetectionDataset(args.data)
    model = ssd.SSD300(len(dataset.label_names))
    contenders = {
        "ChainerCV": lambda i: chainercv_example(dataset, model, i),
        "chainer_mgpu": mgpu.detection.TrainingSet(dataset, model).__getitem__,
    }

    seconds, positives = dict.fromkeys(contenders, 0.0), dict.fromkeys(contenders, 0)
    for i in range(len(dataset)):
        for name, make_example in contenders.items():
            start = time.perf_counter()
            example = make_example(i)
            seconds[name] += time.perf_counter() - start
            positives[name] += mgpu.detection.count_positives([example])

    for name, total in seconds.items():
        print(
            f"{name:<13}{1000 * total / len(dataset):5.1f} ms an image, "
            f"{len(dataset) / total:3.0f} images/s, {positives[name] / len(dataset):.0f} positives"
        )
    print(f"{seconds['ChainerCV'] / seconds['chainer_mgpu']:.1f} times as fast")


if __name__ == "__main__":
    main()
