"""Options for runs of a second, as keywords and as flags."""

from chainer_mgpu import cli

COMMON = {"devices": "cpu", "workers": "thread,0", "batchsize": 4}
DETECTOR = {**COMMON, "model": "ssd-tiny", "size": 64}
CLASSIFIER = {**COMMON, "model": "cnn", "size": 16}


def as_flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def command(*words, **options):
    return cli.main([*map(str, words), *as_flags(options)])
