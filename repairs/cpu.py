"""Openings through which Chainer's CPU code first offers a call to ``chainer_mgpu._cpu``."""

from __future__ import annotations

from repairs.kinds import Repair

_REASON = "Chainer's code for the CPU spends most of its time on copies and page faults."


def _offer(file: str, owner: str, before: str, arrays: str, call: str) -> Repair:
    """In the class or function ``owner``, make ``call`` ahead of the first line like ``before``."""
    return Repair(
        _REASON,
        f"chainer/{file}.py",
        rf"(?ms)^((?:class|def) {owner}\(.*?)^( +)(?={before})",
        rf"\1\2if _cpu.takes({arrays}) and (result := _cpu.{call}) is not None:\n"
        r"\2    return result\n\2",
    )


def _convolution(file: str, owner: str, call: str) -> Repair:
    file, before = (
        f"functions/connection/{file}",
        r"if self\.groups > 1:\n +(?:#.*?)?return self\._",
    )
    return _offer(file, owner, before, "*inputs", f"convolution.{call}")


_CPU_METHOD = r"if \((?:\w+\.ndim == 2\s+and )?intel64"  # how each forward_cpu begins
_BATCH_NORM = "functions/normalization/batch_normalization"
_GROUP_NORM = "functions/normalization/group_normalization"
_LINEAR = "chainer/functions/connection/linear.py"
_SUM = "functions/math/sum"

_OFFERS = (
    _convolution("convolution_2d", "Convolution2DFunction", "convolve(self, x, W, b)"),
    _convolution("convolution_2d", "Convolution2DGradW", "weight_gradient(self, x, gy)"),
    _convolution("deconvolution_2d", "Deconvolution2DFunction", "deconvolve(self, x, W, b)"),
    _offer(
        _BATCH_NORM,
        "_impl_selector",
        "xp = ",
        "*inputs",
        "normalization.batch_norm(batch_norm_func, x)",
    ),
    _offer(
        _BATCH_NORM,
        "FixedBatchNormalization",
        "mode = ",
        "*inputs",
        "normalization.fixed_batch_norm(self, *inputs)",
    ),
    _offer(
        _BATCH_NORM,
        "FixedBatchNormalization",
        "f = Fixed",
        "gy.raw_array",
        "normalization.fixed_batch_norm_gradients(self, indexes, gamma, var, gy)",
    ),
    _offer(
        _GROUP_NORM,
        "GroupNormalization",
        "interm_dtype = ",
        "*inputs",
        "normalization.group_norm(self, *inputs)",
    ),
    _offer(
        _GROUP_NORM,
        "GroupNormalization",
        r"interm_dtype = [^\n]*\s+gamma = chainer",
        "gy.raw_array",
        "normalization.group_norm_gradients(self, x, gamma, gy)",
    ),
    _offer(_SUM, "Sum", "ret = ", "x", "normalization.channel_sums(x, self.axis, self.keepdims)"),
    _offer(_SUM, "SumTo", r"return utils\.sum_to", "x", "normalization.sum_to(x, self._shape)"),
    *(
        _offer(f"functions/pooling/{file}", owner, before, f"*{x}", f"pooling.{name}(self, *{x})")
        for file, owner, before, x, name in (
            ("max_pooling_nd", "MaxPoolingND", _CPU_METHOD, "x", "max_pool"),
            ("max_pooling_nd", "MaxPoolingNDGrad", _CPU_METHOD, "gy", "max_pool_gradient"),
            ("average_pooling_2d", "AveragePooling2D", _CPU_METHOD, "x", "average_pool"),
            ("average_pooling_2d", "AveragePooling2DGrad", _CPU_METHOD, "gy", "average_gradient"),
            ("unpooling_2d", "Unpooling2D", r"if \(self\.outh %", "x", "unpool"),
            ("unpooling_2d", "Unpooling2DGrad", r"if self\._use_int", "gy", "unpool_gradient"),
        )
    ),
    *(
        _offer(f"functions/{file}", owner, before, arrays, f"elementwise.{call}")
        for file, owner, before, arrays, call in (
            ("activation/relu", "ReLU", _CPU_METHOD, "*inputs", "relu(self, *inputs)"),
            ("activation/relu", "ReLUGrad2", "gx = gy", "gy, self.b", "relu_gradient(self.b, gy)"),
            ("activation/leaky_relu", "LeakyReLU", r"y = x\.copy", "x", "leaky_relu(self, x, x)"),
            (
                "activation/leaky_relu",
                "_LeakyReLUGrad",
                "gy = gy",
                "gy",
                "leaky_relu(self, gy, self.cond)",
            ),
            ("math/basic_math", "Add", "# may broadcast", "*x", "add(*x)"),
        )
    ),
    _offer(
        "optimizers/adam",
        "AdamRule",
        r"grad = grad\.astype",
        "param.data, grad",
        "elementwise.adam(self, param.data, grad)",
    ),
)

REPAIRS = (
    Repair(
        "The faster layers need a switch.",
        "chainer/__init__.py",
        r"(?m)^(?=global_config\.use_ideep = )",
        "global_config.fast_cpu = bool(int(os.environ.get('CHAINER_FAST_CPU', '1')))\n",
    ),
    *_OFFERS,
    Repair(
        "Backward raises on the CPU if a deconvolution's input needs no gradient.",
        "chainer/functions/connection/deconvolution_2d.py",
        r"_set_cover_all\(x, W\)",
        "_set_cover_all(x.shape, W.shape)",
    ),
    Repair(
        "NumPy multiplies float16 matrices without a BLAS, a hundred times as slowly.",
        _LINEAR,
        r"(?<== )(x|gy|gy\.T)\.dot\(([\w.]+)\)",
        r"_cpu.dot(\1, \2)",
        edits=3,
    ),
    Repair(
        "NumPy multiplies float16 matrices without a BLAS, a hundred times as slowly.",
        _LINEAR,
        r"(?<=static_linear_no_bias\(xp, )x\.dtype == W\.dtype",
        r"\g<0> and not _cpu.is_float16(x)",
    ),
    *(
        Repair(_REASON, file, r"\Z", "\n\nfrom chainer_mgpu import _cpu\n")
        for file in sorted({_LINEAR, *(offer.files for offer in _OFFERS)})
    ),
)
