"""Score a detector on a split through Detector and through its ONNX file.

python benchmarks/onnx_map.py result/bccd-fpn-resnet18 ../shared/data/bccd test
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from chainercv.evaluations import eval_detection_voc

import chainer_mgpu as mgpu

LOWEST_SCORE = 0.01  # as in eval.py


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("result", "data", "split"):
        parser.add_argument(name)
    args = parser.parse_args()

    detector = mgpu.Detector.load(args.result, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        detector.export_onnx(path)
        session = onnxruntime.InferenceSession(path.read_bytes())
    dataset = mgpu.datasets.DetectionDataset(args.data, args.split)
    if list(dataset.label_names) != detector.label_names:
        parser.error("the data has other classes than the model")

    truth, answers = [], {"Detector": [], "ONNX Runtime": []}
    for i in range(len(dataset)):
        pixels = dataset.read_pixels(i)
        truth.append(dataset.annotation(i))
        found = detector.predict(pixels, LOWEST_SCORE)
        answers["Detector"].append((found.bbox, found.label, found.score))
        feed = {"image": pixels, "score_thresh": np.float32([LOWEST_SCORE])}
        boxes, labels, scores = session.run(["boxes", "labels", "scores"], feed)
        answers["ONNX Runtime"].append((boxes[:, [1, 0, 3, 2]], labels, scores))
    for name, rows in answers.items():
        scores = eval_detection_voc(*zip(*rows, strict=True), *zip(*truth, strict=True))
        n_box = sum(len(bbox) for bbox, _, _ in rows)
        print(f"{name}: all-point mAP {scores['map']:.4f} from {n_box} boxes")


if __name__ == "__main__":
    main()
