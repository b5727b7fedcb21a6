"""Nothing is checked at import: ``python -m chainer_mgpu doctor`` does that job."""


def check() -> None:
    pass
