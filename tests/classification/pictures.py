import numpy as np
from PIL import Image

from tests.experiment.scripts import call_script

QUICK = ["--model", "cnn", "--size", 16, "--batchsize", 6, "--workers", "thread,0"]


def write_pictures(root, colours, count=6):
    """Writes train/ and val/, in which each class is noise around its own colour."""
    random = np.random.RandomState(0)
    for split in ("train", "val"):
        for name, colour in colours.items():
            (root / split / name).mkdir(parents=True)
            for i in range(count):
                pixels = (random.randint(0, 50, (20, 24, 3)) + colour).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{i}.png")
    return root


def write_red_and_blue(root):
    return write_pictures(root, {"red $_$": (200, 0, 0), "青": (0, 0, 200)})


def train(data, out, *flags, devices="cpu,cpu"):
    """Trains a tiny classifier in this process, and returns the exit code."""
    where = ["--data", data, "--out", out, "--devices", devices]
    return call_script("classifier/train.py", *QUICK, *where, *flags)
