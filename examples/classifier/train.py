"""Train a classifier on a folder that has one sub-folder for each class.

    python examples/classifier/train.py --data photos --devices 0,1

It does what `chainer-mgpu train` does. Run the same command again to resume.
"""

from chainer_mgpu import experiment
from chainer_mgpu.tasks import classifier


def main():
    args = classifier.make_parser(__doc__).parse_args()
    training = classifier.prepare(args)

    # In a copy, add your own extensions here. Their state is saved with the run. For example:
    #     training.trainer.extend(extensions.ParameterStatistics(training.model))

    training.run()


if __name__ == "__main__":
    experiment.main(main)
