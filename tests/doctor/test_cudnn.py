import os
import subprocess
import sys

import pytest

from chainer_mgpu import _nvidia_libraries

COUNT_WARNINGS = """
import os, warnings
import chainer
from chainer.backends import cuda
from chainer_mgpu import doctor
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for ids in ([0], [0, 1], [1]):
        doctor.prepare_gpus(ids)
        print(len(caught), chainer.should_use_cudnn(">=auto"))
print(*(warning.message for warning in caught))
"""


@pytest.mark.gpu(2)
@pytest.mark.rig
def test_absent_cudnn_warns_once():
    environment = {name: value for name, value in os.environ.items() if name != "CHAINER_CUDNN"}
    output = subprocess.check_output(
        [sys.executable, "-W", "error", "-c", COUNT_WARNINGS], env=environment, text=True
    )
    assert output.startswith("1 False\n1 False\n1 False\nTraining goes on without cuDNN")
    assert "nvidia-cudnn-cu12==8.9.*" in output


@pytest.mark.skipif(not _nvidia_libraries.CUDNN.find_in_wheel(), reason="needs the cuda12x extra")
def test_real_cudnn_is_turned_off_only_for_a_card_that_it_cannot_serve(python, fake_driver):
    output = python("-c", COUNT_WARNINGS, **fake_driver, FAKE_CAPABILITY="120").stdout
    assert output.startswith("0 True\n1 False\n1 False\nTraining goes on without cuDNN")
    assert "GPU 1 is a Fake card 1" in output
