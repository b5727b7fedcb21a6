"""Chainer knows a size only as a number. Further passes show which follow the inputs' free ones."""

Shape = tuple[int, ...]
Sizes = tuple[int, ...]  # of one axis: as traced, and then with each free size doubled in turn


def is_free(sizes: Sizes) -> bool:
    return len(set(sizes)) > 1
