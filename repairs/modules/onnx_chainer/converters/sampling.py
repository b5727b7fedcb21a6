"""Functions that change a feature map's size: pooling, unpooling and resizing."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from chainer.functions.array.resize_images import compute_indices_and_weights
from onnx_chainer.converters.arrays import reshape_to_output
from onnx_chainer.converters.conversion import END, Conversion, converts, ints
from onnx_chainer.sizes import is_free


class Window(NamedTuple):
    """A sliding window's extent, stride and padding along each axis after the channels."""

    span: np.ndarray
    stride: np.ndarray
    pad: np.ndarray

    def sliding(self, c: Conversion) -> dict[str, Any]:
        """ONNX's attributes. Chainer's ``cover_all`` pads the far edge more."""
        after = np.maximum(self.pad, self._overhang(c.out_shape, c.shape))
        return {"strides": self.stride.tolist(), "pads": [*self.pad.tolist(), *after.tolist()]}

    def spreading(self, c: Conversion) -> dict[str, Any]:
        """Those of a ``ConvTranspose``. Chainer's ``outsize`` cuts or extends the far edge."""
        after = self._overhang(c.shape, c.out_shape)
        return {
            "strides": self.stride.tolist(),
            "pads": [*self.pad.tolist(), *np.maximum(after, 0).tolist()],
            "output_padding": np.maximum(-after, 0).tolist(),
        }

    def _overhang(self, coarse: tuple[int, ...], fine: tuple[int, ...]) -> np.ndarray:
        """How far the last window reaches past the far edge."""
        return (np.array(coarse[2:]) - 1) * self.stride + self.span - self.pad - fine[2:]


def window_of(f: Any, span: Any = None) -> Window:
    if hasattr(f, "stride"):
        return Window(*map(np.array, (f.ksize if span is None else span, f.stride, f.pad)))
    span = (f.kh, f.kw) if span is None else span
    return Window(*map(np.array, (span, (f.sy, f.sx), (f.ph, f.pw))))


def _max_pooling_options(c: Conversion, pooling: Any) -> dict[str, Any]:
    window = window_of(pooling)
    options = window.sliding(c)
    if pooling.cover_all and any(map(is_free, c.in_sizes()[2:])):
        # This much suits every size, but runtimes take no more than the window.
        most = np.minimum(window.pad + window.stride, window.span) - 1
        rank = len(most)
        options["pads"][rank:] = np.maximum(options["pads"][rank:], most).tolist()
    return {"kernel_shape": window.span.tolist(), **options}


@converts("MaxPoolingND")
def max_pooling(c: Conversion) -> str:
    return c.add("MaxPool", c.x, **_max_pooling_options(c, c.function))


@converts("MaxPoolingIndices", since=10)
def max_pooling_indices(c: Conversion) -> str:
    """ONNX numbers the places of the whole array, and Chainer those of a window."""
    options = _max_pooling_options(c, c.function.pooling)
    _, place = c.add_with_outputs("MaxPool", 2, c.x, **options)
    window, index, factor = window_of(c.function.pooling), ints(0), 1
    for axis in reversed(range(len(window.span))):
        size, n_windows = c.shape[2 + axis], c.out_shape[2 + axis]
        starts = ints(*range(n_windows)) * window.stride[axis] - window.pad[axis]
        starts = starts.reshape(-1, *[1] * (len(window.span) - 1 - axis))
        offset = c.add("Sub", c.add("Mod", place, ints(size)), starts)
        total = c.add("Add", c.add("Mul", offset, ints(factor)), index)
        index, place, factor = total, c.add("Div", place, ints(size)), factor * window.span[axis]
    return c.cast(total, c.function.outputs[0]().dtype)


@converts("AveragePooling2D", "AveragePoolingND")
def average_pooling(c: Conversion) -> str:
    window, x = window_of(c.function), c.x
    options = {"kernel_shape": window.span.tolist(), **window.sliding(c)}
    if window.pad.any() and getattr(c.function, "pad_value", 0) is not None:
        # The zeros count. OpenCV 4 ignores the attribute that says so.
        before, after = np.split(np.array(options.pop("pads")), 2)
        x = c.pad(x, [0, 0, *before], [0, 0, *after], "constant")
    return c.add("AveragePool", x, **options)


@converts("Unpooling2D", "UnpoolingND")
def unpooling(c: Conversion) -> str:
    window = window_of(c.function)
    excess = np.array(c.shape[2:]) * window.stride - c.out_shape[2:]
    if (window.span != window.stride).any() or window.pad.any() or (excess < 0).any():
        planes = c.reshape(c.x, -1, 1, *c.shape[2:])
        return _spread(c, planes, np.ones((1, 1, *window.span), c.dtype), window)
    larger = _repeat_values(c, window.stride)
    if not excess.any():
        return larger
    ends = [-int(count) or END for count in excess]
    return c.slice(larger, range(2, len(c.shape)), [0] * len(ends), ends)


@converts("Upsampling2D")
def upsampling(c: Conversion) -> str:
    """Each value goes to the one plane that its index names, and each plane to its own place."""
    window = window_of(c.function)
    n_places = int(window.span.prod())
    planes, indices = (c.reshape(name, -1, 1, *c.shape[2:]) for name in c.inputs)
    places = np.arange(n_places, dtype=np.int32).reshape(1, -1, 1, 1)
    is_chosen = c.cast(c.add("Equal", c.cast(indices, np.int32), places), c.dtype)
    kernel = np.eye(n_places, dtype=c.dtype).reshape(n_places, 1, *window.span)
    return _spread(c, c.add("Mul", is_chosen, planes), kernel, window)


def _spread(c: Conversion, planes: str, kernel: np.ndarray, window: Window) -> str:
    options = {"kernel_shape": window.span.tolist(), **window.spreading(c)}
    return reshape_to_output(c, c.add("ConvTranspose", planes, kernel, **options), [])


@converts("ResizeImages")
def resize_images(c: Conversion) -> str:
    old, new = np.array(c.shape[2:]), np.array(c.out_shape[2:])
    if c.function.mode == "nearest":
        if not (new % old).any():
            return _repeat_values(c, new // old)
        # Runtimes find the nearest pixel in single precision, and so sometimes another one.
        rows, columns, _, _ = compute_indices_and_weights(new, old, "nearest", False, np)
        narrow = c.add("Gather", c.x, columns.astype(np.int64), axis=3)
        return c.add("Gather", narrow, rows.astype(np.int64), axis=2)
    c.require_opset(11)
    scales = (new / old).astype(np.float32)
    is_short = old * scales.astype(np.float64) < new  # the size is rounded down
    scales[is_short] = np.nextafter(scales[is_short], np.float32(np.inf))
    transformation = "align_corners" if c.function.align_corners else "half_pixel"
    return _resize(c, scales, mode="linear", coordinate_transformation_mode=transformation)


def _repeat_values(c: Conversion, factors: np.ndarray) -> str:
    if c.opset >= 11:
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return _resize(c, factors, mode="nearest", **options)
    scales = np.array([1, 1, *factors], np.float32)
    if c.opset < 9:
        return c.add("Upsample", c.x, scales=scales.tolist())
    return c.add("Upsample" if c.opset == 9 else "Resize", c.x, scales)


def _resize(c: Conversion, scales: np.ndarray, **options: str) -> str:
    no_region = np.zeros(0, np.float32)
    return c.add("Resize", c.x, no_region, np.array([1, 1, *scales], np.float32), **options)
