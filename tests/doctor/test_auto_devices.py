def test_auto_says_why_it_takes_the_cpu_on_a_machine_with_a_driver(python, plant, fake_driver):
    plant("cupy/__init__.py", "raise ImportError('damaged')")
    script = (
        "import chainer, chainer_mgpu as m; print(m.Replicas(chainer.Link(), 'auto').devices[0])"
    )
    result = python("-c", script, **fake_driver)
    assert result.stdout.strip() == "@numpy"
    assert "Using the CPU, although there is an NVIDIA driver" in result.stderr
    assert "pip install" in result.stderr
