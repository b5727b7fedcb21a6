"""What ``onnx_chainer.export`` follows, what it refuses, and the file that it writes."""

import threading

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import onnx_chainer
import pytest

from .helpers import Model, assert_agrees, noise, run_file

onnx = pytest.importorskip("onnx")


@pytest.mark.windows
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("as_given", [str, lambda path: path])
def test_the_documented_call(as_given, tmp_path):
    model = chainer.Sequential(L.Convolution2D(4, 3), L.BatchNormalization(4), F.relu, L.Linear(2))
    model[1].avg_mean[:] = 3
    path = tmp_path / "模型.onnx"
    onnx_chainer.export(model, np.zeros((1, 3, 5, 5), np.float32), as_given(path), save_text=True)
    exported = onnx.load_from_string(path.read_bytes())
    assert (exported.ir_version, exported.opset_import[0].version) == (6, 11)
    assert [value.name for value in exported.graph.input] == ["Input_0"]
    assert "_avg_mean" in path.with_suffix(".onnx.txt").read_text(encoding="utf-8")
    assert b"test_export" not in path.read_bytes()
    assert_agrees(exported, model, 9 * noise(1, 3, 5, 5))


@pytest.mark.gpu
def test_a_model_on_a_gpu():
    links = L.Convolution2D(3, 4, 3), L.BatchNormalization(4)
    model = Model(lambda conv, norm, x: F.max_pooling_2d(norm(conv(x)), 2) - x.xp.ones(1), *links)
    x = model.to_device(0).device.send(noise(1, 3, 5, 5))
    exported = onnx_chainer.export(model, x, input_shapes=("N", 3, 5, 5))
    assert_agrees(exported, model.to_device("@numpy"), noise(3, 3, 5, 5, seed=1))


def test_several_inputs_and_outputs_keep_their_order():
    def compute(x, mask):
        early = F.tanh(x)
        return F.where(mask, F.exp(early), x), early, x, early, chainer.Variable(noise(2))

    args = {"x": noise(2, 3), "mask": noise(2, 3) > 0}
    exported = onnx_chainer.export(Model(compute), args, input_names=["x", "mask"])
    assert type(args["x"]) is np.ndarray
    assert_agrees(exported, Model(compute), noise(2, 3, seed=1), noise(2, 3, seed=2) > 0)


def test_a_forward_may_treat_its_inputs_as_arrays():
    def compute(x, mask):
        assert np.shape(x) == (2, 3)
        return x * np.broadcast_to(np.expand_dims(mask, 1), x.shape).astype(x.dtype)

    exported = onnx_chainer.export(Model(compute), [noise(2, 3), np.int32([1, 1])])
    x = noise(2, 3, seed=1)
    np.testing.assert_array_equal(run_file(exported, [x, np.int32([0, 1])])[0], x * [[0], [1]])
    assert not hasattr(chainer.Variable, "astype")


def test_an_external_converter_gets_only_the_functions_own_inputs():
    def convert(params):
        indices = params.context.add_const(params.func.indices, "indices")
        inputs = [*params.input_names, indices]
        return [onnx.helper.make_node("Gather", inputs, params.output_names)]

    order = np.int32([2, 0, 1])
    model = Model(lambda x: F.permutate(x, order))
    exported = onnx_chainer.export(model, noise(3, 2), external_converters={"Permutate": convert})
    assert_agrees(exported, model, noise(3, 2, seed=1))


def frozen_stage(link, x):
    with chainer.no_backprop_mode():
        h = link(x)
    return h * x


def unchained(link, x):
    h = link(F.tanh(x))
    h.unchain_backward()
    return h * x


def normalised_weights(link, x):
    return F.linear(x, F.inv(link.W))  # which ONNX cannot do


class OldStyle(chainer.Function):
    def forward(self, inputs):
        return (inputs[0] * 2,)


@pytest.mark.parametrize(
    "compute",
    [
        frozen_stage,
        unchained,
        normalised_weights,
        lambda link, x: link(link(x).array) + chainer.Variable(x.array),
        lambda link, x: F.forget(lambda h: F.tanh(link(h)), x),
        lambda link, x: link(chainer.Variable(noise(2, 3))) + x,
        lambda link, x: (F.cumprod(x, 1), link(x))[1],
    ],
)
def test_values_are_followed_where_chainers_graph_is_cut(compute):
    model = Model(compute, L.Linear(3, 3))
    assert_agrees(onnx_chainer.export(model, noise(2, 3) / 9), model, noise(2, 3, seed=1))


def test_a_link_that_is_used_twice_has_its_weights_once():
    norm, unused = L.BatchNormalization(3, initial_avg_mean=2), L.Linear(3, 3)
    model = Model(lambda norm, _, x: norm(norm(x)), norm, unused)
    exported = onnx_chainer.export(model, noise(2, 3))
    assert len(exported.graph.initializer) == 4
    assert_agrees(exported, model, noise(2, 3, seed=1))


def test_a_recurrent_state_is_the_files_start_and_stays_the_models():
    lstm = L.LSTM(3, 2)
    lstm(noise(2, 3))
    assert_agrees(onnx_chainer.export(lstm, noise(2, 3)), lstm, noise(2, 3, seed=1))


def test_without_its_parameters_the_file_takes_them_as_inputs():
    link = L.Linear(3, 2, nobias=True)
    exported = onnx_chainer.export(
        chainer.Sequential(link, F.relu), noise(1, 3), export_params=False
    )
    assert "param_0_W" in [value.name for value in exported.graph.input]
    assert not exported.graph.initializer


def test_another_threads_functions_are_left_alone():
    def compute(x):
        thread = threading.Thread(target=in_another_thread)
        thread.start()
        thread.join()
        return -x

    def in_another_thread():
        with chainer.no_backprop_mode():
            creators.append(F.relu(noise(2)).creator)

    creators = []
    onnx_chainer.export(Model(compute), noise(2))
    assert set(creators) == {None}


def refusal(compute, tmp_path, x=None, **options):
    x = np.zeros((2, 3), np.float32) if x is None else x
    with pytest.raises(onnx_chainer.ExportError) as caught:
        onnx_chainer.export(Model(compute), x, tmp_path / "a.onnx", **options)
    assert list(tmp_path.iterdir()) == []
    return str(caught.value)


def test_an_input_that_forward_gives_to_numpy_is_refused_with_the_cause(tmp_path):
    message = refusal(lambda x: F.cast(np.concatenate((x, x)), "f"), tmp_path)
    assert "gives an input to NumPy" in message


def test_a_forward_that_fails_on_arrays_too_keeps_its_own_error():
    with pytest.raises(chainer.utils.type_check.InvalidType):
        onnx_chainer.export(L.Linear(4, 2), noise(2, 3))


@pytest.mark.parametrize(
    ("compute", "problem"),
    [
        (lambda x: F.relu(F.cumprod(x, 1)), "Cumprod cannot be exported to ONNX"),
        (lambda x: OldStyle()(x), "OldStyle cannot be exported to ONNX"),
        (lambda x: F.pad(x, 1, "wrap"), "Pad cannot be exported with these arguments: ONNX pads"),
        (lambda x: x + np.sin(x.array), "Add is given a value that forward computes outside"),
        (lambda x: x + 1e-9 * float(x.array.max()), "AddConstant is given a value"),
        (lambda x: F.where(x.array > 0, x, -x), "Where is given a value"),
        (lambda x: F.where(x.array >= 0, x, -x), "Where is given a value"),
        (lambda x: x * (x.array > 128), "Mul is given a value"),
        (lambda x: x[:, x.array[0].argsort()], "GetItem is given a value"),
        (lambda x: F.gaussian(x, x) + 1, "Gaussian cannot be exported"),
        (lambda x: x + np.random.rand(3), "Add is given a value"),
        (lambda x: F.exp(x) if x.array.any() else F.sin(x), "Sin is not called in the same way"),
    ],
)
def test_a_refusal_names_the_function_and_the_users_line(compute, problem, tmp_path):
    message = refusal(compute, tmp_path)
    assert message.startswith(f"{__file__}, line {compute.__code__.co_firstlineno}: {problem}")
    assert message.splitlines()[-1].startswith("    (lambda x: ")


def test_a_maximum_is_noticed_although_random_values_come_close_to_it(tmp_path):
    pixels = np.random.RandomState(0).randint(256, size=(300, 300)).astype(np.float32)
    assert "given a value" in refusal(lambda x: x / x.array.max(), tmp_path, pixels)


@pytest.mark.parametrize("padding", [-1, 0])
def test_a_mask_of_padding_is_noticed_although_the_example_has_none(padding, tmp_path):
    embed = L.EmbedID(5000, 1, ignore_label=-1)

    def compute(ids):
        return embed(ids)[:, 0] * (ids.array != padding)

    assert "Mul is given a value" in refusal(compute, tmp_path, np.int32([7, 4000, 90]))


def test_an_output_that_numpy_computed_is_refused(tmp_path):
    message = refusal(lambda x: chainer.Variable(np.exp(x.array)), tmp_path)
    assert message.startswith("An output of the model is given a value that forward computes")


def test_a_buffer_that_forward_fills_is_refused(tmp_path):
    buffer = np.zeros((2, 3), np.float32)
    assert "given a value" in refusal(lambda x: x * np.sin(x.array, out=buffer), tmp_path)


def test_a_change_in_place_is_refused(tmp_path):
    def compute(x):
        x.array -= 1
        return F.exp(x)

    assert "differs from Chainer's" in refusal(compute, tmp_path)


@pytest.mark.parametrize(
    ("compute", "problem"),
    [
        (lambda x: x / len(x), "differs from Chainer's"),
        (lambda x: x + np.arange(len(x))[:, None], "an array that forward builds for a size"),
        (lambda x: sum(F.separate(x)), "is not called in the same way"),
        (lambda x: x.reshape(6), "forward fails on other inputs of shape (4, 3)"),
    ],
)
def test_a_size_that_forward_fixes_cannot_be_free(compute, problem, tmp_path):
    assert problem in refusal(compute, tmp_path, input_shapes=("N", 3))


def test_inputs_that_cannot_be_random_are_checked_on_a_second_example(tmp_path):
    def compute(x, rows):
        assert (rows.array[:, 0] == 0).all()
        return x + rows

    args = [noise(2), np.float32([[0, 1], [0, 2]])]
    assert "give a second example as check=" in refusal(compute, tmp_path, args)
    other = [noise(2, seed=1), np.float32([[0, 5], [0, 7]])]
    assert_agrees(onnx_chainer.export(Model(compute), args, check=other), Model(compute), *other)


def test_a_users_converter_is_used_and_checked(tmp_path):
    def converting_to(operator):
        def convert(params):
            return [onnx.helper.make_node(operator, params.input_names * 2, params.output_names)]

        return {"external_converters": {"OldStyle": convert}}

    def compute(x):
        return OldStyle()(x)

    with pytest.warns(FutureWarning):
        exported = onnx_chainer.export(Model(compute), noise(2), **converting_to("Add"))
        assert "differs from Chainer's" in refusal(compute, tmp_path, **converting_to("Mul"))
    assert run_file(exported, [np.float32([1, 4])])[0].tolist() == [2, 8]


def test_bad_arguments(tmp_path):
    assert "An input is a list" in refusal(F.stack, tmp_path, [[noise(2)]])
    assert "has no opset 99" in refusal(F.relu, tmp_path, opset_version=99)
    assert "opset_version=9 or later" in refusal(F.erf, tmp_path, opset_version=7)
