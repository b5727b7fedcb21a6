"""Write large pictures with small marks, in YOLO format, on which to measure ``--tile``.

python benchmarks/small_objects.py marks
chainer-mgpu train marks --model ssd-tiny --tile 160 --iteration 500
chainer-mgpu eval result/marks-ssd-tiny
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 1600, 1200
NAMES = ("spot", "cross")


def draw_surface(random):
    """Uneven light, grain, and long lines and large rings that are no marks."""
    light = Image.fromarray(random.randint(110, 190, (6, 8)).astype(np.uint8))
    light = np.asarray(light.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))
    grey = (light + random.normal(0, 6, light.shape)).clip(0, 255).astype(np.uint8)
    picture = Image.fromarray(grey).convert("RGB")
    draw = ImageDraw.Draw(picture)
    for _ in range(3):
        y, x = random.randint(HEIGHT - 200), random.randint(WIDTH - 200)
        draw.line((0, y, WIDTH, y + random.randint(200)), fill=(80, 80, 80), width=3)
        draw.ellipse((x, y, x + 180, y + 180), outline=(80, 80, 80), width=4)
    return picture


def draw_mark(draw, random):
    """Return the mark's line of a label file."""
    label, side = random.randint(len(NAMES)), random.randint(12, 21)
    left, top = random.randint(WIDTH - side), random.randint(HEIGHT - side)
    right, bottom = left + side - 1, top + side - 1
    colour = (random.randint(20, 70),) * 3
    if NAMES[label] == "spot":
        draw.ellipse((left, top, right, bottom), fill=colour)
    else:
        draw.line((left, top, right, bottom), fill=colour, width=3)
        draw.line((left, bottom, right, top), fill=colour, width=3)
    box = np.array([left + side / 2, top + side / 2, side, side]) / (WIDTH, HEIGHT, WIDTH, HEIGHT)
    return " ".join([str(label), *(f"{value:.6f}" for value in box)]) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    random = np.random.RandomState(0)
    for split, count in (("train", 40), ("val", 12)):
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True)
        for i in range(count):
            picture = draw_surface(random)
            marks = [
                draw_mark(ImageDraw.Draw(picture), random) for _ in range(random.randint(3, 9))
            ]
            picture.save(root / "images" / split / f"{split}_{i}.jpg", quality=90)
            (root / "labels" / split / f"{split}_{i}.txt").write_text("".join(marks))
    (root / "classes.txt").write_text("\n".join(NAMES))


if __name__ == "__main__":
    main()
