"""``chainer-mgpu export``: a trained model as one ONNX file."""

from __future__ import annotations

import argparse

from chainer_mgpu import experiment
from chainer_mgpu._results.outputs import task_of
from chainer_mgpu.inference.onnx import metadata_path
from chainer_mgpu.tasks.choosing import MODEL_CLASSES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("result", type=experiment.path, help="the --out folder of a training run, or a model in it")
    add("--best", action="store_true", help="use best_model.npz instead of model.npz")
    add(
        "--out",
        "-o",
        type=experiment.path,
        metavar="FILE",
        help="the file to write (default: <result>/model.onnx)",
    )
    add(
        "--network-only",
        action="store_true",
        help="leave out resizing and decoding, for OpenCV, TensorRT and OpenVINO "
        "(default file: model-network.onnx)",
    )
    experiment.add_network_flag(parser)


def run(args: argparse.Namespace) -> int:
    kind = MODEL_CLASSES[task_of(args.result)]
    network = experiment.load_function(args.network)
    loaded = kind.load(args.result, best=args.best, device="cpu", network=network)
    ending = "-network.onnx" if args.network_only else ".onnx"
    out = args.out or loaded.path.with_name(loaded.path.stem + ending)
    loaded.export_onnx(out, args.network_only)
    print(f"Wrote {out} from {loaded.path}. ONNX Runtime gives the same results on test pictures.")
    if args.network_only:
        print(f"Its metadata, also in {metadata_path(out)}, says how to prepare and decode.")
    if tile := loaded.settings.get("tile"):
        print(f"It was trained with --tile {tile}, so it takes windows of {tile} x {tile} pixels.")
    if loaded.pixel_range:
        low, high = loaded.pixel_range
        print(
            f"It was trained with --pixel-range {low:g},{high:g}, so scale 12- and 16-bit pictures "
            f"from that range to 0 to 255 first."
        )
    return 0
