import numpy as np
from PIL import Image, ImageColor

from chainer_mgpu._drawing.boxes import class_colour, draw_boxes
from chainer_mgpu._drawing.fonts import legible
from chainer_mgpu._drawing.tables import format_table
from chainer_mgpu.cli import main
from tests.data.files import SCENES, voc_text, write, write_image, write_voc


def check(capsys, data, out):
    code = main(["check-data", str(data), "--out", str(out)])
    return code, capsys.readouterr().out


def test_a_users_picture_with_the_name_of_a_chart_is_kept(tmp_path, capsys):
    write_voc(tmp_path / "data", tmp_path / "data")
    own = write(tmp_path / "out/classes.png", b"mine")
    code, out = check(capsys, tmp_path / "data", tmp_path / "out")
    assert (code, own.read_bytes()) == (2, b"mine")
    assert "classes.png would be replaced" in out


def test_every_problem_is_listed_with_its_file(tmp_path, capsys):
    data = tmp_path / "data"
    odd = {"flat": [("$\\x{$\x9b", 1, 1, 1, 9)] * 12, "cut": SCENES["a"], "broken": [], "lost": []}
    write_voc(data / "train", data / "train", SCENES | odd)
    write_voc(data / "val", data / "val")
    write(data / "train/cut.jpg", write_image(tmp_path / "whole.png").read_bytes()[:60])
    write(data / "train/broken.xml", "<annotation>")
    write(data / "val/a.xml", voc_text(SCENES["a"]).replace(">5<", ">five<"))
    (data / "train/lost.jpg").unlink()
    code, out = check(capsys, data, tmp_path / "out")
    errors = {line.split()[1] for line in out.splitlines() if line.startswith("error:")}
    assert (code, errors) == (2, {"train/cut.jpg:", "train/broken.xml:", "val/a.xml,"})
    assert out.count("warning: train/flat.xml, object") == 12
    assert "warning: train/lost.xml: its picture is missing" in out
    assert "\x9b" not in out
    assert ["犬小屋", "1", "1", "2"] in map(str.split, out.splitlines())
    for name in ("samples.jpg", "classes.png", "box-sizes.png"):
        with Image.open(tmp_path / "out" / name) as picture:
            assert np.asarray(picture).std() > 5


def test_objects_are_too_small_only_if_they_are_at_the_size_that_training_chooses(tmp_path, capsys):
    for split in ("train", "val"):
        (tmp_path / "data" / split).mkdir(parents=True)
        Image.new("RGB", (1600, 200), "red").save(tmp_path / "data" / split / "a.jpg")
        write(tmp_path / "data" / split / "a.txt", "0 0.5 0.5 0.01 0.08")
    assert "shrink" not in check(capsys, tmp_path / "data", tmp_path / "out")[1]
    main(["check-data", str(tmp_path / "data"), "--out", str(tmp_path / "out"), "--size", "256x64"])
    assert "pixels a side at --size 256x64" in capsys.readouterr().out


def test_clean_classes_pass_even_with_the_pictures_among_them(tmp_path, capsys):
    for name in ("cat/1.png", "cat/2.png", "_dog/1.png", "_dog/2.png", "_dog/3.png"):
        write_image(tmp_path / name)
    first = check(capsys, tmp_path, tmp_path / "check-data")
    assert first == check(capsys, tmp_path, tmp_path / "check-data")
    assert first[0] == 0
    assert "a folder for each class, 5 pictures, 2 classes" in first[1]


def test_json_lines_are_all_parsed(tmp_path, capsys):
    code, out = check(capsys, write(tmp_path / "a.jsonl", "1\nx\n3\n{\n"), tmp_path)
    assert code == 2
    assert "line 2: is not valid" in out
    assert "line 4: is not valid" in out


def test_boxes_are_drawn_where_they_are():
    pixels = np.zeros((60, 90, 3), np.uint8)
    drawn = np.asarray(draw_boxes(pixels, np.array([[30, 10, 50, 80]]), ["犬"], [1]))
    assert tuple(drawn[40, 80]) == tuple(drawn[50, 45]) == ImageColor.getrgb(class_colour(1))
    assert not drawn[40, 45].any()
    assert (drawn[:30] > 200).all(axis=2).any()  # white text
    assert not pixels.any()
    assert draw_boxes(pixels, np.zeros((0, 4)), [], []).size == (90, 60)


def test_a_character_that_no_font_has_is_spelled_out():
    assert legible("a\U0010fffd") == "a\\U0010fffd"


def test_a_table_lines_up_wide_and_combining_characters():
    rows = [("class", "n"), ("犬小屋", 1), ("cafe\u0301", 20)]
    assert format_table(["<", ">3"], rows).splitlines() == [
        "class     n",
        "犬小屋    1",
        "cafe\u0301     20",
    ]


def test_a_picture_that_cannot_be_written_is_bad_input(tmp_path, capsys):
    write_voc(tmp_path / "data", tmp_path / "data")
    (tmp_path / "out/classes.png").mkdir(parents=True)
    code, out = check(capsys, tmp_path / "data", tmp_path / "out")
    assert code == 2
    assert "cannot write the pictures there" in out
