"""Every change made to Chainer 7.8.1 and ChainerCV 0.13.1, with its reason."""

from __future__ import annotations

from typing import NamedTuple


class Repair(NamedTuple):
    """``re.sub`` over the files that match a glob. It must make exactly `edits` edits."""

    reason: str
    files: str
    pattern: str
    replacement: str
    edits: int = 1


class Module(NamedTuple):
    """A file of ``modules/`` that is added at, or replaces, `path`."""

    reason: str
    path: str
    source: str


def _move_with_link(file: str, *statements: str) -> Repair:
    body = "".join(f"        {statement}\n" for statement in statements)
    return Repair(
        "Overriding to_cpu and to_gpu warns at import, and cannot move a link between GPUs.",
        f"chainercv/{file}",
        r"    def to_cpu\(self\):\n(?: {8}.*\n)+\n    def to_gpu\(.*\n(?: {8}.*\n)+",
        "    def device_resident_accept(self, visitor):\n"
        "        super().device_resident_accept(visitor)\n" + body,
    )


MODULES = (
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
    # CUDA
    Repair(
        "CuPy does not look in NVIDIA's wheels, and `import chainer` may be a script's first line.",
        "chainer/backends/cuda.py",
        r"(?m)^(?=    import cupy$)",
        "    from chainer_mgpu import _nvidia_libraries\n    _nvidia_libraries.expose()\n",
    ),
    Repair(
        "CuPy warns at import that cuDNN is absent or has moved; that matters only on a GPU.",
        "chainer/backends/cuda.py",
        r"(?m)^        if 7 < _cupy_major:\n.*\n.*import cupy\.cudnn\n",
        "        with warnings.catch_warnings():\n"
        "            warnings.simplefilter('ignore')\n"
        "            import cupy.cuda.cudnn\n"
        "            import cupy.cudnn\n",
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
        "from chainer_mgpu import doctor\n        msg = doctor.explain_no_gpu()",
    ),
    Repair(
        "The import warns that cuDNN is absent. prepare_gpus says so when a GPU is used, and why.",
        "chainer/backends/cuda.py",
        r"(?s)    if \(not cudnn_enabled and.*?_already_warned = True\n",
        "",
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
        "On Windows, OpenCV cannot open a path with non-ASCII characters.",
        "chainercv/utils/image/read_image.py",
        r"cv2\.imread\(file, color_option\)",
        "cv2.imdecode(np.fromfile(file, np.uint8), color_option)",
    ),
)
