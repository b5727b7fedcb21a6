"""Every change made to Chainer 7.8.1 and ChainerCV 0.13.1, with its reason.

Those that concern cuDNN are in ``cudnn.py``.
"""

from __future__ import annotations

from repairs import cpu, cudnn, divisors, export, launch, resuming, step
from repairs.kinds import Module, Repair


def _move_with_link(file: str, *statements: str) -> Repair:
    body = "".join(f"        {statement}\n" for statement in statements)
    return Repair(
        "Overriding to_cpu and to_gpu warns at import, and cannot move a link between GPUs.",
        f"chainercv/{file}",
        r"    def to_cpu\(self\):\n(?: {8}.*\n)+\n    def to_gpu\(.*\n(?: {8}.*\n)+",
        "    def device_resident_accept(self, visitor):\n"
        "        super().device_resident_accept(visitor)\n" + body,
    )


def _keep_dtype(file: str, names: str, edits: int) -> Repair:
    return Repair(
        "In NumPy 2 and CuPy 14, a constant such as numpy.sqrt(2) makes float32 arrays float64.",
        f"chainer/functions/{file}",
        rf"(?m)self\.({names}) = \1$",
        r"self.\1 = function_node._python_scalar(\1)",
        edits,
    )


# Chainer needs these once it is repaired, so none may move without its repair.
IMPORTED_FROM_THE_PACKAGE = (
    "chainer_mgpu._cpu",
    "chainer_mgpu._cuda.channel_sums",
    "chainer_mgpu._cuda.checks",
    "chainer_mgpu._cuda.cudnn_fallback",
    "chainer_mgpu._cuda.cudnn_for_chainer",
    "chainer_mgpu._cuda.libraries",
    "chainer_mgpu._cuda.ordered_sums",
    "chainer_mgpu.launch.chainermn",
)

MODULES = (
    *export.MODULES,
    Module(
        "ChainerMN needs MPI and NCCL. Its data-parallel names lead to ours.",
        "chainermn/__init__.py",
        "chainermn.py",
    ),
    Module(
        "The check needs pkg_resources and numpy.distutils, and knows only CuPy 7.",
        "chainer/_environment_check.py",
        "environment_check.py",
    ),
    Module(
        "chainer.testing, which ChainerCV imports, asks pkg_resources about requirements.",
        "chainer/testing/_requirements.py",
        "requirements.py",
    ),
    Module(
        "Chainer's own setup.py would write this file.",
        "chainerx/_build_info.py",
        "build_info.py",
    ),
    Module(
        "The Cython extension needs a compiler, and fails to compile on Python 3.11 and later.",
        "chainercv/utils/bbox/_nms_gpu_post.py",
        "nms_gpu_post.py",
    ),
    Module(
        "ChainerCV checks none of its downloads.",
        "chainercv/datasets/voc/_checksums.py",
        "voc_checksums.py",
    ),
)

REPAIRS = (
    # Python and setuptools
    Repair(
        "setuptools has dropped pkg_resources.",
        "chainer/testing/*helper.py",
        r"import pkg_resources\n",
        "from chainer.testing import _requirements as pkg_resources\n",
        edits=2,
    ),
    Repair(
        "setuptools has dropped pkg_resources.",
        "chainercv/__init__.py",
        r"(?s)import pkg_resources\n(.*)pkg_resources\.get_distribution\('chainercv'\)\.version",
        r"\1'0.13.1'",
    ),
    Repair(
        "Python 3.12 has dropped distutils.",
        "chainercv/utils/download.py",
        r"(?s)from distutils\.util import strtobool\n(.*)strtobool\((os\.getenv\(.*?\))\)",
        r"\1\2.lower() not in ('n', 'no', 'f', 'false', 'off', '0')",
    ),
    Repair(
        "Python 3.12 warns that extracting without a filter lets an archive write anywhere.",
        "chainercv/utils/download.py",
        r"(?m)^( +)(?=t\.extractall)",
        r"\1t.extraction_filter = getattr(tarfile, 'data_filter', None)\n\1",
        edits=2,
    ),
    Repair(
        "mock is part of the standard library now.",
        "chainer/testing/*.py",
        r"(?m)^    import mock$",
        "    from unittest import mock",
        edits=2,
    ),
    Repair(
        "Importing ChainerCV creates a pytest mark, which is an error in a user's strict suite.",
        "chainercv/utils/testing/attr.py",
        r"pfnci_skip = pytest\.mark\.pfnci_skip",
        "pfnci_skip = lambda test: pytest.mark.pfnci_skip(test)",
    ),
    Repair(
        "Invalid escape sequences in docstrings are SyntaxWarnings.",
        "chainercv/*.py",
        r"(?<!\\)\\(?=[#_]|Delta)",
        r"\\\\",
        edits=119,
    ),
    Repair(
        "Comparing with a literal by identity is a SyntaxWarning, and false for a parsed flag.",
        "chainercv/datasets/ade20k/*.py",
        r" is 'auto'",
        " == 'auto'",
        edits=2,
    ),
    Repair(
        "protobuf 4 refuses stubs that build their own descriptors, so Caffe models cannot load.",
        "chainer/links/caffe/protobuf3/caffe_pb2.py",
        r"(?s)\A.*?serialized_pb=_b\(([^\n]*)\)\n.*",
        "from google.protobuf import descriptor_pool\n"
        "from google.protobuf.internal import builder\n\n"
        r"DESCRIPTOR = descriptor_pool.Default().AddSerializedFile(b\1)"
        "\nbuilder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())\n"
        "builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())\n",
    ),
    # NumPy
    Repair(
        "NumPy 1.24 has dropped the aliases of bool, int and float.",
        "chainer*.py",
        r"(?<!`)\b(?:np|numpy)\.(bool|int|float)\b",
        r"\1",
        edits=28,
    ),
    Repair(
        "NumPy 2 has dropped sctypes.",
        "chainer/functions/array/as_strided.py",
        r"np\.sctypes\['int'\]",
        "(np.int8, np.int16, np.int32, np.int64)",
    ),
    Repair(
        "NumPy 2 has dropped sctypes.",
        "chainer/functions/array/as_strided.py",
        r" not in np\.sctypes\['float'\]",
        ".kind != 'f'",
    ),
    Repair(
        "Python's numbers take the dtype of an array, and NumPy 2's do not.",
        "chainer/function_node.py",
        r"\Z",
        "\n\nimport numpy\n\n\ndef _python_scalar(value):\n"
        "    return value.item() if isinstance(value, numpy.generic) else value\n",
    ),
    _keep_dtype("math/clip.py", "x_min|x_max", 2),
    _keep_dtype("loss/huber_loss.py", "delta", 1),
    _keep_dtype("normalization/batch_normalization.py", "eps", 4),
    _keep_dtype("normalization/group_normalization.py", "eps", 4),
    _keep_dtype("normalization/l*.py", "eps|k|alpha|beta", 8),
    Repair(
        "NumPy 1.24 stacks no generator, so the losses of FPN and Mask R-CNN raise.",
        "chainercv/links/model/fpn/*_head.py",
        r"(xp\.array\(\(l,\).* in range\(n_level\))",
        r"[\1]",
        edits=2,
    ),
    Repair(
        "NumPy 2's meshgrid returns a tuple, so Categorical.log_prob raises.",
        "chainer/distributions/categorical.py",
        r"\[mg \+ \[(.*)\]\]",
        r"[(*mg, \1)]",
        edits=2,
    ),
    Repair(
        "NumPy 2 refuses a Python integer that does not fit, such as -1 to pad unsigned values.",
        "chainer/functions/array/pad_sequence.py",
        r"(?<=y\[i, l:\] = )self\.padding",
        "numpy.array(self.padding).astype(y.dtype)[()]",
    ),
    Repair(
        "NumPy 2's arrays have a device too, which changes what debug_print says.",
        "chainer/variable.py",
        r"getattr\(array, 'device', 'CPU'\)",
        "'CPU' if xp is numpy else array.device",
    ),
    Repair(
        "h5py 3 reads text as bytes, so a loaded string would be \"b'text'\".",
        "chainer/serializers/hdf5.py",
        r"(?m)^(?=        else:\n            value = type\(value\))",
        "        elif isinstance(value, str) and hasattr(dataset, 'asstr'):\n"
        "            value = dataset.asstr()[()]\n",
    ),
    Repair(
        "Labels of a wrong shape raise an error about the type check itself, not InvalidType.",
        "chainer/functions/loss/softmax_cross_entropy.py",
        r"(?<=if )t_type\.dtype\.kind(?= == 'i':)",
        r"type_check.eval(\g<0>)",
    ),
    # The step
    *step.REPAIRS,
    *divisors.REPAIRS,
    *launch.REPAIRS,
    # Resuming
    *resuming.REPAIRS,
    # The CPU
    *cpu.REPAIRS,
    # ONNX-Chainer
    *export.REPAIRS,
    # CUDA
    *cudnn.REPAIRS,
    Repair(
        "CuPy may not find NVIDIA's wheels, and `import chainer` may be a script's first line.",
        "chainer/backends/cuda.py",
        r"(?m)^(?=    import cupy$)",
        "    from chainer_mgpu._cuda import libraries as _libraries\n"
        "    _libraries.import_cupy()\n",
    ),
    Repair(
        "CuPy 14 adds to a float16 atomically only what is a float16 itself.",
        "chainer/functions/array/resize_images.py",
        r"(?m)(?<=, )(w\d \* gy)(?=\);$)",
        r"T(\1)",
        edits=4,
    ),
    Repair(
        "CuPy 14 adds to a float16 atomically only what is a float16 itself.",
        "chainer/functions/loss/negative_sampling.py",
        r"(?<=atomicAdd\(&gW\[k \* c \+ j\], )(.*)(?=\);)",
        r"T(\1)",
    ),
    Repair(
        "CuPy has deprecated scatter_add, and warns at every backward pass of a slice.",
        "chainer/functions/array/get_item.py",
        r"gx\.scatter_add\(",
        "backend.cuda.cupy.add.at(gx, ",
    ),
    Repair(
        "CuPy has deprecated scatter_add.",
        "chainer/*.py",
        r"cuda\.cupyx\.scatter_add",
        "cuda.cupy.add.at",
        edits=4,
    ),
    Repair(
        "Atomic additions come in any order, so EmbedID ignores cudnn_deterministic.",
        "chainer/functions/connection/embed_id.py",
        r"(?m)^(?=        else:\n            utils\.nondeterministic)",
        "        elif chainer.config.cudnn_deterministic:\n"
        "            from chainer_mgpu._cuda.ordered_sums import add_rows\n"
        "            add_rows(gy, x, gW, self.ignore_label)\n",
    ),
    *(
        Repair(
            "CuPy sums a bias's gradient on one block of threads a channel, a fraction of a card.",
            f"chainer/{file}",
            r"(?s)(import chainer\n)(.*)x\.sum\(",
            r"\1from chainer_mgpu._cuda.channel_sums import sum_over\n\2sum_over(x, ",
        )
        for file in ("functions/math/sum.py", "utils/array.py")
    ),
    Repair(
        "CuPy warns at import that NCCL is absent, which it always is on Windows.",
        "chainer/training/updaters/multiprocess_parallel_updater.py",
        r"    from cupy\.cuda import nccl\n    _available = True\n",
        "    with warnings.catch_warnings():\n"
        "        warnings.simplefilter('ignore')\n"
        "        from cupy.cuda import nccl\n"
        "    _available = nccl.available\n",
    ),
    Repair(
        "'CUDA environment is not correctly set up' names neither the cause nor the fix.",
        "chainer/backends/cuda.py",
        r"(?s)msg = \('CUDA environment .*?_resolution_error\)",
        "from chainer_mgpu._cuda import checks\n        msg = checks.explain_no_gpu()",
    ),
    Repair(
        "The flag exists only in the importing thread, so moving a link fails in any other.",
        "chainer/device_resident.py",
        r"_thread_local = threading\.local\(\)\n",
        "class _ThreadFlags(threading.local):\n    flag_gpu_to_gpu = None\n\n\n"
        "_thread_local = _ThreadFlags()\n",
    ),
    _move_with_link(
        "links/model/ssd/ssd.py",
        "self.coder._default_bbox = visitor.visit_array(self.coder._default_bbox)",
    ),
    _move_with_link(
        "links/model/yolo/yolo_v2.py",
        "self._default_bbox = visitor.visit_array(self._default_bbox)",
    ),
    _move_with_link(
        "links/model/yolo/yolo_v3.py",
        "self._default_bbox = visitor.visit_array(self._default_bbox)",
        "self._step = visitor.visit_array(self._step)",
    ),
    _move_with_link(
        "links/model/pixelwise_softmax_classifier.py",
        "if self.class_weight is not None:",
        "    self.class_weight = visitor.visit_array(self.class_weight)",
    ),
    _move_with_link(
        "utils/testing/constant_stub_link.py",
        "for output in self._outputs:",
        "    visitor.visit_variable(output)",
    ),
    Repair(
        "Pascal VOC has moved.",
        "chainercv/datasets/voc/voc_utils.py",
        r"http://host\.robots",
        "https://thor.robots",
        edits=3,
    ),
    Repair(
        "A download that was cut short, or a proxy's page, would be kept and unpacked.",
        "chainercv/datasets/voc/voc_utils.py",
        r"(?<= )utils\.cached_download\(urls\[key\]\)",
        "_checksums.download(urls[key])",
    ),
    Repair(
        "A download that was cut short, or a proxy's page, would be kept and unpacked.",
        "chainercv/datasets/voc/voc_utils.py",
        r"from chainercv import utils\n",
        r"\g<0>from chainercv.datasets.voc import _checksums\n",
    ),
    Repair(
        "On Windows, OpenCV cannot open a path with non-ASCII characters.",
        "chainercv/utils/image/read_image.py",
        r"cv2\.imread\(file, color_option\)",
        "cv2.imdecode(np.fromfile(file, np.uint8), color_option)",
    ),
)
