import functools
import itertools
import tempfile

import chainer
import pytest
from chainer.backends import cuda

import chainer_mgpu as mgpu
from chainer_mgpu import cli
from chainer_mgpu._cuda import graphs
from chainer_mgpu._cuda.devices import parse_devices
from chainer_mgpu._runtime.findings import Status
from chainer_mgpu.doctor import network, proof, runs
from chainer_mgpu.parallel.exchange import reducer, transfer


def run_doctor(capsys, *arguments):
    code = cli.main(["doctor", *arguments])
    proofs = [
        line for line in capsys.readouterr().out.splitlines() if line[5:20].strip() == "Proof"
    ]
    return code, [line.split()[0] for line in proofs], proofs


def first_statuses(devices, n):
    return [found.status for found in itertools.islice(proof.prove(parse_devices(devices)), n)]


def test_cpu_replicas_pass_with_or_without_a_gpu(capsys):
    code, statuses, proofs = run_doctor(capsys, "--devices", "cpu,cpu")
    assert (code, statuses) == (0, ["ok", "ok", "ok"])
    assert proofs[-1].endswith("(bit for bit)")


def test_the_trial_runs_print_nothing(capsys):
    assert first_statuses("cpu,cpu", 1) == [Status.OK]
    assert capsys.readouterr() == ("", "")


def test_a_wrong_reduction_fails(monkeypatch):
    wrong = functools.partial(mgpu.ParallelUpdater, shard_weight=lambda shard: 1)
    monkeypatch.setattr(runs, "ParallelUpdater", wrong)
    assert first_statuses("cpu,cpu", 1) == [Status.FAIL]


def test_an_overlap_that_changes_the_last_bit_fails(monkeypatch):
    finish = reducer.Reducer.finish

    def finish_badly(self):
        flats = finish(self)
        if self._overlap:
            flats[1] *= 1 + 2**-23
        return flats

    monkeypatch.setattr(reducer.Reducer, "finish", finish_badly)
    assert first_statuses("cpu,cpu", 2) == [Status.OK, Status.FAIL]


def test_a_resume_that_loads_nothing_fails(capsys, monkeypatch):
    class Forgetful(mgpu.Checkpointer):
        def maybe_load(self, trainer):
            trainer.out = tempfile.mkdtemp(dir=trainer.out)
            super().maybe_load(trainer)

    monkeypatch.setattr(runs, "Checkpointer", Forgetful)
    code, statuses, proofs = run_doctor(capsys, "--devices", "cpu,cpu")
    assert (code, statuses) == (1, ["ok", "ok", "FAIL"])
    assert "not true that a resumed run" in proofs[-1]


def test_a_device_that_does_not_exist_is_bad_input(capsys):
    assert cli.main(["doctor", "--devices", "cpu,banana"]) == 2
    assert "banana" in capsys.readouterr().err


@pytest.mark.gpu(2)
def test_gpus_pass_whatever_kernels_the_user_has_chosen(capsys, monkeypatch):
    monkeypatch.setattr(chainer.global_config, "cudnn_deterministic", False)
    monkeypatch.setattr(chainer.global_config, "autotune", True)
    code, statuses, proofs = run_doctor(capsys, "--devices", "1,0")
    assert (code, set(statuses)) == (0, {"ok"}), proofs
    assert any("in processes" in text for text in proofs)
    if not cuda.has_cupy_cudnn:
        assert proofs[-4].endswith("a replayed run equals an eager one (bit for bit)")
    assert proofs[-3].endswith("a run with overlap equals one without (bit for bit)")
    assert proofs[-1].endswith("long sums on each GPU are right")


@pytest.mark.gpu
def test_a_driver_that_skips_a_graph_gets_a_warning(monkeypatch):
    monkeypatch.setattr(graphs.Program, "run", lambda self: [call() for call in self.calls[1:]])
    run = functools.partial(runs.train_unsynchronised, parse_devices("0"), True)
    finding = proof._judge(proof._Claim("a replay is right", run, run, cudnn=False))
    assert finding.status is Status.WARN
    assert "has differed" in finding.text


@pytest.mark.gpu(2)
@pytest.mark.rig
def test_a_card_that_fails_a_long_sum_fails():
    import cuda_on_cpu

    cuda_on_cpu.fail_launch(1, nth=5)
    finding = proof._judge_reductions(parse_devices("0,1"))
    assert finding.status is Status.FAIL
    assert "CUPY_ACCELERATORS" in finding.fix


@pytest.mark.gpu(2)
def test_buckets_leave_on_a_side_stream_while_backward_runs(monkeypatch):
    events = []
    download, backward = transfer.download, network._Delay.backward

    def note_download(flat, host=None):
        if flat.device.id == 1 and cuda.cupy.cuda.get_current_stream().ptr != 0:
            events.append("bucket")
        return download(flat, host)

    def note_layer(node, indexes, gradients):
        if gradients[0].array.device.id == 1:
            events.append("layer")
        return backward(node, indexes, gradients)

    monkeypatch.setattr(transfer, "download", note_download)
    monkeypatch.setattr(network._Delay, "backward", note_layer)
    monkeypatch.setattr(runs, "_STEPS", 1)
    runs.step_parallel(parse_devices("0,1"), "thread")
    assert events[:7] == ["layer", "layer", "bucket", "bucket", "layer", "layer", "bucket"]


@pytest.mark.gpu(2)
@pytest.mark.rig
def test_a_copy_that_does_not_wait_for_backward_fails(monkeypatch):
    import cuda_on_cpu

    def download_at_once(bus, flat, host):
        with bus._streams.down:
            return transfer.download(flat, host)

    monkeypatch.setattr(transfer.Copier, "download", download_at_once)
    assert first_statuses("0,1", 2) == [Status.OK, Status.FAIL]
    assert cuda_on_cpu.hazards()
    cuda_on_cpu.reset()


@pytest.mark.gpu(2)
@pytest.mark.rig
def test_a_failing_card_fails():
    import cuda_on_cpu

    cuda_on_cpu.fail_launch(1, nth=10)
    assert first_statuses("0,1", 2) == [Status.OK, Status.FAIL]


@pytest.mark.gpu
@pytest.mark.our_cudnn
def test_a_cudnn_that_refuses_every_convolution_is_no_proof_of_cudnn(monkeypatch):
    from chainer_mgpu._cuda.cudnn import api, convolution

    monkeypatch.setattr(convolution, "_plan", convolution._plan.__wrapped__)  # keep no refusal
    monkeypatch.setattr(api.functions(), "cudnnConvolutionForward", lambda *arguments: 3009)
    assert first_statuses("0", 4) == [Status.OK, Status.OK, Status.WARN, Status.WARN]
