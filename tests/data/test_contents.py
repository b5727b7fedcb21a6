from chainer_mgpu.data.files.contents import find_equal_files, mark_files
from chainer_mgpu.datasets import ClassificationDataset
from tests.data.files import idx_bytes, write


def test_files_that_differ_in_one_byte_anywhere_are_told_apart(tmp_path):
    contents = [bytes(place) + b"\1" + bytes(30_000 - place) for place in (0, 15_000, 30_000, 0)]
    paths = [str(write(tmp_path / f"{n}.bmp", content)) for n, content in enumerate(contents)]
    paths += [str(tmp_path / "gone"), str(tmp_path / "gone too")]
    assert find_equal_files(paths) == [[0, 3]]
    assert len(set(mark_files(paths))) == 4


def test_equal_pictures_of_an_idx_file_stay_together(tmp_path):
    write(tmp_path / "images-idx3-ubyte", idx_bytes([[[n % 30]] for n in range(90)]))
    write(tmp_path / "labels-idx1-ubyte", idx_bytes([n % 2 for n in range(90)]))
    sides = [ClassificationDataset(tmp_path, split) for split in ("train", "val")]
    train, val = ({int(img.max()) for img, _ in side[:]} for side in sides)
    assert val and not train & val
