"""Train a detector on a folder of pictures labelled in VOC, COCO or YOLO format.

    python examples/ssd/train.py --data my-pictures --devices 0,1

It does what `chainer-mgpu train` does. Run the same command again to resume.
"""

from chainer_mgpu import experiment
from chainer_mgpu.tasks import detector


def main():
    args = detector.make_parser(__doc__).parse_args()
    training = detector.prepare(args)

    # In a copy, add your own extensions here. Their state is saved with the run. For example:
    #     training.trainer.extend(extensions.ParameterStatistics(training.model))

    training.run()


if __name__ == "__main__":
    experiment.main(main)
