import numpy as np

from chainer_mgpu._runtime.seeds import derive_seed


def test_every_key_and_their_order_count():
    keys = [(), (0,), (0, 0), (1, 2), (2, 1), (12,), (-1, 2), (2**70,)]
    seeds = {derive_seed(*key) for key in keys}
    assert len(seeds) == len(keys)
    assert all(0 <= seed < 2**32 for seed in seeds)


def test_seeds_never_change_because_saved_runs_depend_on_them():
    assert derive_seed(1, 2, 3) == derive_seed(np.int32(1), np.int64(2), 3) == 3066602209
