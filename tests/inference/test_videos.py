"""Every frame that can be read, with its time, and a word on those that cannot."""

import io
import re
import struct
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

from chainer_mgpu import InputError
from chainer_mgpu.data.files.images import find_images
from chainer_mgpu.inference.videos import Video, writing_video
from tests.data.files import told

pytestmark = pytest.mark.filterwarnings("error::chainer_mgpu.errors.MgpuWarning")


def write_video(path, codec, count):
    """Frame n has the grey level 4n, and 25 make a second."""
    writer = cv2.VideoWriter(
        str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), 25, (64, 48)
    )
    for number in range(count):
        writer.write(np.full((48, 64, 3), 4 * number, np.uint8))
    writer.release()
    return path


def write_matroska(path, milliseconds, duration):
    def element(code, *parts):
        body = b"".join(p.to_bytes(4, "big") if isinstance(p, int) else p for p in parts)
        return bytes.fromhex(code) + b"\x01" + len(body).to_bytes(7, "big") + body

    jpeg = io.BytesIO()
    Image.new("RGB", (16, 16)).save(jpeg, "JPEG")
    video = element("86", b"V_MJPEG"), element("e0", element("b0", 16), element("ba", 16))
    track = element("ae", element("d7", 1), element("83", 1), element("23e383", 40_000_000), *video)
    parts = [element("1549a966", element("4489", struct.pack(">d", duration)))]
    parts.append(element("1654ae6b", track))
    for time in milliseconds:
        block = element("a3", b"\x81\0\0\x80", jpeg.getvalue())
        parts.append(element("1f43b675", element("e7", time), block))
    path.write_bytes(
        element("1a45dfa3", element("4282", b"matroska")) + element("18538067", *parts)
    )
    return path


def frames_of(path, every=1, pixel_range=None):
    return [frame for batch in Video(str(path), every, pixel_range).batches(7) for frame in batch]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mpg", "MPG2"), ("a.ts", "MPG2"), ("a.mp4", "mp4v"), ("a.avi", "MPG2")]
)
def test_every_frame_has_its_time(tmp_path, name, codec):
    write_video(tmp_path / name, codec, 20)
    (path,) = find_images([tmp_path], videos=True)
    assert [frame.seconds for frame in frames_of(path)] == [n / 25 for n in range(20)]


def test_reading_goes_on_after_damaged_frames(tmp_path):
    data = bytearray(write_video(tmp_path / "a.avi", "MJPG", 50).read_bytes())
    for match in list(re.finditer(b"(?s)\xff\xd8\xff.*?\xff\xd9", bytes(data)))[30:33]:
        data[match.start() : match.end()] = bytes(len(match[0]))
    (tmp_path / "a.avi").write_bytes(data)
    with told("3 damaged frame.* from frame 30"):
        frames = frames_of(tmp_path / "a.avi", every=2)
    numbers = [n for n in range(0, 50, 2) if n not in (30, 32)]
    assert [frame[:2] for frame in frames] == [(n, n / 25) for n in numbers]
    assert [round(frame.pixels.mean() / 4) for frame in frames] == numbers


def test_the_loss_of_the_last_frames_is_told(tmp_path):
    data = write_video(tmp_path / "a.avi", "MJPG", 50).read_bytes()
    (tmp_path / "a.avi").write_bytes(data[: data.rindex(b"\xff\xd8\xff") - 8])
    with told("only 49 of its 50 frames"):
        assert len(frames_of(tmp_path / "a.avi")) == 49


@pytest.mark.parametrize(
    ("milliseconds", "warnings"),
    [
        ([*range(0, 400, 40), 1000, 2000, 3000, 3960], []),
        ([*range(0, 2000, 40), *range(2400, 4000, 40)], ["1 gap.* from 1.96 to 2.40 s"]),
        (list(range(0, 3000, 40)), ["up to 3.00 of 4.00 s"]),
    ],
    ids=["uneven", "gap", "short"],
)
def test_uneven_times_are_told_from_losses(tmp_path, milliseconds, warnings):
    with told(*warnings):
        frames = frames_of(write_matroska(tmp_path / "a.mkv", milliseconds, 4000))
    assert [frame.seconds for frame in frames] == [time / 1000 for time in milliseconds]


def test_a_16_bit_video_is_on_the_models_scale(tmp_path):
    options = [cv2.VIDEOWRITER_PROP_DEPTH, cv2.CV_16U, cv2.VIDEOWRITER_PROP_IS_COLOR, 0]
    path, codec = str(tmp_path / "a.mkv"), cv2.VideoWriter.fourcc(*"FFV1")
    writer = cv2.VideoWriter(path, cv2.CAP_FFMPEG, codec, 25, (16, 16), options)
    writer.write(np.full((16, 16), 819, np.uint16))
    writer.release()
    (frame,) = frames_of(path, pixel_range=(0, 4095))
    assert (frame.pixels.shape, np.unique(frame.pixels).tolist()) == ((16, 16, 3), [51])


def test_a_depth_that_opencv_cannot_give_is_refused_only_with_a_range(tmp_path):
    path = tmp_path / "a.y4m"
    path.write_bytes(b"YUV4MPEG2 W16 H16 F25:1 Cmono12\nFRAME\n" + b"\xff\x0f" * 256)
    assert frames_of(path)[0].pixels.min() == 255
    with pytest.raises(InputError, match=r"a\.y4m: has more than 8 bits"):
        frames_of(path, pixel_range=(0, 4095))


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files as POSIX does")
def test_a_full_disk_leaves_no_broken_video(tmp_path):
    script = """if True:
        import pathlib, resource, numpy
        from chainer_mgpu.inference.videos import writing_video
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with writing_video(pathlib.Path("a.mp4"), 25) as add:
            for frame in numpy.random.randint(0, 256, (40, 120, 160, 3), "u1"):
                add(frame)
    """
    done = subprocess.run([sys.executable, "-Bc", script], cwd=tmp_path, capture_output=True)
    assert b"RunError: a.mp4 cannot be written" in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("rate", [29.97, 200 / 3, 119.947, 959.04])
def test_a_phones_uneven_rate_can_be_written(tmp_path, rate):
    with writing_video(tmp_path / "a.mp4", rate) as add:
        for _ in range(3):
            add(np.zeros((32, 32, 3), np.uint8))
    assert Video(str(tmp_path / "a.mp4"), 1).rate == pytest.approx(rate, rel=1e-3)
