"""The data of train.py: pairs of a (1, 28, 28) float32 picture from 0 to 1 and an int32 label."""

from pathlib import Path

import chainer
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from chainer_mgpu import InputError
from chainer_mgpu.datasets import ClassificationDataset

DOWNLOADS = {
    "mnist": chainer.datasets.get_mnist,
    "fashion-mnist": chainer.datasets.get_fashion_mnist,
}


def load(data):
    """The training and the test set of a folder of IDX files, a name in DOWNLOADS, or None."""
    if data is None:
        print("No --data was given, so this run uses generated digits.")
        return draw_digits(2000, seed=0), draw_digits(400, seed=1)
    if Path(data).is_dir():
        return read_split(data, "train"), read_split(data, "val")
    if data not in DOWNLOADS:
        raise InputError(f"--data {data} is not a folder, nor one of {', '.join(DOWNLOADS)}.")
    try:
        return DOWNLOADS[data](ndim=3)
    except OSError as error:
        raise InputError(
            f"--data {data} could not be downloaded ({error}). Fetch its four *-ubyte.gz files "
            "by hand and pass their folder as --data."
        ) from None


def read_split(folder, split):
    dataset = ClassificationDataset(folder, split)
    imgs = [dataset.read_pixels(i)[:, :, 1] for i in range(len(dataset))]
    if {img.shape for img in imgs} != {(28, 28)} or len(dataset.label_names) > 10:
        raise InputError(
            f"--data {folder} is not like MNIST: 28 x 28 pictures of at most 10 classes. "
            "For other pictures, use examples/classifier/train.py."
        )
    return as_dataset(np.stack(imgs), dataset.labels)


def draw_digits(count, seed):
    random = np.random.RandomState(seed)
    fonts = [ImageFont.load_default(size) for size in range(20, 27)]
    labels = random.randint(10, size=count)
    imgs = []
    for label in labels:
        image = Image.new("L", (28, 28))
        centre, font = tuple(random.randint(12, 17, 2)), fonts[random.randint(len(fonts))]
        ImageDraw.Draw(image).text(centre, str(label), fill=255, font=font, anchor="mm")
        imgs.append(np.asarray(image.rotate(random.uniform(-20, 20), Image.Resampling.BILINEAR)))
    return as_dataset(np.stack(imgs), labels)


def as_dataset(imgs, labels):
    return chainer.datasets.TupleDataset(imgs[:, None] / np.float32(255), labels.astype(np.int32))
