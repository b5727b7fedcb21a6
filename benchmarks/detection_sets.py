"""Write two data sets in YOLO format that are unlike those on which the detector was tuned.

    python benchmarks/detection_sets.py ../shared/data/aquarium sets

``close-ups`` cuts the source's larger objects out, so that each nearly fills its picture. ``wide``
has a dozen similar letters on strips of the source's pictures.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from chainer_mgpu.datasets import DetectionDataset

SPLITS = {"train": 500, "val": 150}
LETTERS = "BDEFGHMNOPQR"
WIDE = 1024, 256
SMALLEST_CLOSE_UP = 48


def close_up(dataset, random):
    """A picture with its boxes, each of which is ``(top, left, bottom, right)``, and labels."""
    while True:
        picture, boxes, labels = dataset[random.randint(len(dataset))][:3]
        large = np.flatnonzero((boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= SMALLEST_CLOSE_UP)
        if len(large):
            break
    box = boxes[random.choice(large)].reshape(2, 2)
    margins = (box[1] - box[0]) * random.uniform(0.02, 0.2, (2, 2)) * [[-1], [1]]
    start, end = (box + margins).clip(0, picture.shape[1:]).astype(int)
    visible = boxes.reshape(-1, 2, 2).clip(start, end) - start
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    kept = (visible[:, 1] - visible[:, 0]).prod(axis=1) > areas / 2
    picture = picture[:, start[0] : end[0], start[1] : end[1]].transpose(1, 2, 0)
    scale = 400 / max(picture.shape)
    picture = cv2.resize(picture, None, fx=scale, fy=scale)
    return picture, visible[kept].reshape(-1, 4) * scale, labels[kept]


def wide(dataset, random):
    source = dataset[random.randint(len(dataset))][0].transpose(1, 2, 0)
    top = random.randint(len(source) * 3 // 4)
    picture = cv2.resize(source[top : top + len(source) // 4], WIDE)
    boxes, labels = [], random.randint(len(LETTERS), size=8)
    for slot, label in enumerate(labels):
        mask = np.zeros(WIDE[::-1], np.uint8)
        origin = 128 * slot + random.randint(10, 50), random.randint(90, 240)
        font, scale = random.randint(5), random.uniform(1.2, 2.6)
        cv2.putText(mask, LETTERS[label], origin, font, scale, 255, random.randint(2, 5))
        picture[mask > 127] = random.randint(150, 256, 3)
        x, y, width, height = cv2.boundingRect(mask)
        boxes.append((y, x, y + height, x + width))
    return picture, np.array(boxes), labels


def write(folder, name, picture, boxes, labels):
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(folder / "images" / f"{name}.jpg"), np.uint8(picture[..., ::-1]))
    corners = (boxes.reshape(-1, 2, 2) / picture.shape[:2]).clip(0, 1)[..., ::-1]
    rows = np.column_stack((labels, corners.mean(axis=1), corners[:, 1] - corners[:, 0]))
    np.savetxt(folder / "labels" / f"{name}.txt", rows, "%d %.6f %.6f %.6f %.6f")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    random = np.random.RandomState(0)
    for split, count in SPLITS.items():
        dataset = DetectionDataset(args.source, split)
        sets = ("close-ups", close_up, dataset.label_names), ("wide", wide, LETTERS)
        for name, make, classes in sets:
            for i in range(count):
                write(args.out / name / split, f"{split}{i}", *make(dataset, random))
            (args.out / name / "classes.txt").write_text("\n".join(classes), encoding="utf-8")


if __name__ == "__main__":
    main()
