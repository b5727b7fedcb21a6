"""Nothing is checked at import: ``chainer-mgpu doctor`` does that job."""


def check() -> None:
    pass
