"""Handles, streams, descriptors, workspaces and the memory that a step leaves behind."""

import concurrent.futures
import contextlib
import gc

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer.backends import cuda

import chainer_mgpu as mgpu
from chainer_mgpu import classification, detection
from chainer_mgpu._cuda.cudnn import api
from tests.cuda import calls
from tests.parallel.harness import make_updater

pytestmark = [pytest.mark.gpu, pytest.mark.cudnn]
MB = 1 << 20


@pytest.fixture
def launches(monkeypatch, new_plans):
    """Records the handle, the math type and the workspace size of each forward convolution."""
    recorded, math_types = [], {}
    functions = api.functions()
    convolve, set_math = functions.cudnnConvolutionForward, functions.cudnnSetConvolutionMathType

    def record_math(descriptor, math_type):
        math_types[id(descriptor)] = math_type
        return set_math(descriptor, math_type)

    def record(*arguments):
        math_type = math_types.get(id(arguments[6]))
        recorded.append({"handle": arguments[0], "math": math_type, "workspace": arguments[9]})
        return convolve(*arguments)

    from chainer_mgpu._cuda.cudnn import descriptors

    descriptors.convolution.cache_clear()
    monkeypatch.setattr(functions, "cudnnConvolutionForward", record)
    monkeypatch.setattr(functions, "cudnnSetConvolutionMathType", record_math)
    return recorded


@contextlib.contextmanager
def room_for(n_bytes):
    pool = cuda.cupy.get_default_memory_pool()
    gc.collect()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + n_bytes)
    try:
        yield
    finally:
        pool.set_limit(size=0)


def ones(*shape, dtype=np.float32):
    return cuda.cupy.ones(shape, dtype)


def pictures(n, size):
    random = np.random.RandomState(0)
    return [(random.rand(3, size, size).astype(np.float32), np.int32(i % 2)) for i in range(n)]


@pytest.mark.our_cudnn
def test_two_replicas_on_one_card_both_use_cudnn_with_their_own_handles(launches):
    net = chainer.Sequential(L.Convolution2D(3, 4, 3), L.Linear(4 * 4 * 4, 2))
    with pytest.warns(mgpu.MgpuWarning, match="share"):
        updater = make_updater(L.Classifier(net), "0,0", pictures(8, 6), check=False)
    updater.update()
    launches.clear()  # with the probe's
    updater.update()
    updater.finalize()
    assert len(launches) == len({launch["handle"] for launch in launches}) == 2


@pytest.mark.our_cudnn
def test_ended_threads_pass_their_handles_on(launches):
    for _ in range(5):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(F.convolution_2d, ones(1, 2, 4, 4), ones(2, 2, 3, 3)).result()
    assert len({launch["handle"] for launch in launches}) == 1


def test_calls_follow_the_current_stream():
    for stream in (
        cuda.Stream(non_blocking=True),
        cuda.Stream.null,
        cuda.Stream(non_blocking=True),
    ):
        with stream:
            for name in ("convolution", "BatchNorm", "max pooling"):
                assert calls.error(calls.CALLS[name], "float32") < calls.TOLERANCES["float32"]


@pytest.mark.our_cudnn
@pytest.mark.rig
def test_descriptors_are_reused_and_their_number_is_bounded(monkeypatch):
    import cuda_on_cpu

    from chainer_mgpu._cuda.cudnn.descriptors import CACHE_SIZE

    w, row = ones(1, 1, 1, 1), ones(1, 1, 1, 2 * CACHE_SIZE + 1)
    for width in range(1, 2 * CACHE_SIZE):
        F.convolution_2d(row[..., :width], w)
    assert sum(cuda_on_cpu.cudnn_objects().values()) < 1.2 * CACHE_SIZE

    monkeypatch.delattr(api.functions(), "cudnnCreateTensorDescriptor")
    monkeypatch.delattr(api.functions(), "cudnnGetConvolutionForwardAlgorithm_v7")
    assert F.convolution_2d(row[..., :width], w).shape == (1, 1, 1, width)


@pytest.mark.our_cudnn
@pytest.mark.rig
@pytest.mark.parametrize(
    ("dtype", "setting", "expected"),
    [
        (np.float16, "auto", api.CUDNN_TENSOR_OP_MATH),
        (np.float32, "auto", api.CUDNN_DEFAULT_MATH),
        (np.float16, "never", api.CUDNN_FMA_MATH),
        (np.float32, "never", api.CUDNN_FMA_MATH),
    ],
)
def test_tensor_cores_follow_chainers_setting(launches, dtype, setting, expected):
    with chainer.using_config("use_cudnn_tensor_core", setting):
        F.convolution_2d(ones(8, 8, 4, 4, dtype=dtype), ones(8, 8, 3, 3, dtype=dtype))
    assert launches[0]["math"] == expected


@pytest.mark.our_cudnn
@pytest.mark.rig
def test_the_workspace_is_generous_and_shrinks_when_memory_is_short(launches):
    x, w = ones(4, 32, 128, 128), ones(32, 32, 3, 3)  # 8 MB in and out
    with chainer.using_config("cudnn_deterministic", False):
        F.convolution_2d(x, w, pad=1)
        with room_for(12 * MB):
            y = F.convolution_2d(x, w, pad=1)
    assert launches[0]["workspace"] > 32 * MB
    assert launches[1]["workspace"] < 4 * MB
    assert y.array[3, 31, 5, 5] == 32 * 9


@pytest.mark.our_cudnn
@pytest.mark.rig
def test_a_deterministic_run_keeps_its_algorithm_or_runs_out_of_memory(new_plans):
    x, w = ones(4, 32, 128, 128), ones(32, 32, 3, 3)
    with (
        chainer.using_config("cudnn_deterministic", True),
        room_for(12 * MB),
        pytest.raises(MemoryError),
    ):
        F.convolution_2d(x, w, pad=1)


@pytest.mark.rig
def test_autotuning_fits_into_the_memory_that_is_left():
    cuda.set_max_workspace_size(1024 * MB)
    x, w = ones(2, 3, 9, 11), ones(5, 3, 3, 3)
    with (
        chainer.using_config("autotune", True),
        chainer.using_config("cudnn_deterministic", False),
        room_for(40 * MB),
    ):
        assert F.convolution_2d(x, w).array[1, 4, 0, 0] == 27


@pytest.mark.our_cudnn
def test_cudnn_gets_the_pools_spare_memory_before_it_runs_out(monkeypatch):
    pool, x = cuda.cupy.get_default_memory_pool(), ones(1, 1, 4, 4)
    pool_forward = api.functions().cudnnPoolingForward
    no_room = api.CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED
    cuda.cupy.empty(pool.total_bytes() + MB, np.uint8)  # a new block, which stays in the pool
    held = pool.total_bytes()

    def needing_room(*arguments):
        return no_room if pool.total_bytes() >= held else pool_forward(*arguments)

    monkeypatch.setattr(api.functions(), "cudnnPoolingForward", needing_room)
    assert F.max_pooling_2d(x, 4).array.item() == 1
    held = 0
    with pytest.raises(MemoryError, match="cudnnPoolingForward"):
        F.max_pooling_2d(x, 4)


@pytest.mark.our_cudnn
@pytest.mark.gpu(2)
def test_weights_on_another_card_are_refused_before_a_kernel_reads_them():
    with cuda.Device(1):
        w = ones(2, 2, 3, 3)
    with pytest.raises(ValueError, match="GPU 1 and another on GPU 0"):
        F.convolution_2d(ones(1, 2, 4, 4), w)


def detector():
    net = detection.build_model("ssd-tiny", 2, 64)
    encoded = net.coder.encode(np.array([[8, 8, 40, 50]], np.float32), np.zeros(1, np.int32))
    data = [(img, *encoded) for img, _ in pictures(4, 64)]
    return detection.MultiboxTrainChain(net), data, {"shard_weight": detection.count_positives}


def pooling_layers():
    net = chainer.Sequential(
        L.Convolution2D(3, 4, 3),
        L.BatchNormalization(4),
        lambda x: F.max_pooling_2d(F.relu(x), 2),
        lambda x: F.average_pooling_2d(F.dropout(x), 2),
        lambda x: F.average_pooling_nd(x, 2),
        L.Linear(2),
    )
    return L.Classifier(net), pictures(4, 18), {}


def resnet():
    data = [((255 * img).astype(np.uint8), label) for img, label in pictures(4, 33)]
    return L.Classifier(classification.build_model("resnet18", 2)), data, {}


@pytest.mark.gpu(2)
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (detector, {}),
        (resnet, {}),
        (pooling_layers, {"overlap": True}),
        (pooling_layers, {"sync_batchnorm": True}),
        (pooling_layers, {"micro_batch": 1}),
    ],
)
def test_device_memory_is_flat_with_the_garbage_collector_off(build, options):
    model, data, needed = build()
    updater = make_updater(model, "0,1", data, 4, chainer.optimizers.SGD(1e-6), **needed, **options)
    used = []
    gc.collect()
    gc.disable()
    try:
        for _ in range(4):
            updater.update()
            used.append([])
            for device_id in (0, 1):
                with cuda.Device(device_id):
                    used[-1].append(cuda.cupy.get_default_memory_pool().used_bytes())
    finally:
        gc.enable()
        updater.finalize()
    assert used[1] == used[2] == used[3]
