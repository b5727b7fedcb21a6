name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest]
        python: ["3.10", "3.14"]
        include:
          - { python: "3.10", numpy: "numpy==1.26.*" }
          - { python: "3.14", numpy: "numpy>=2" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: python run.py --setup test
      # OpenCV is named so that pip picks a release that fits this NumPy.
      - run: python run.py -m pip install "${{ matrix.numpy }}" opencv-python-headless
      - run: python run.py chainer-mgpu doctor --devices cpu,cpu
      - run: python run.py -m pytest
      - if: runner.os == 'Linux'
        run: python run.py chainer-mgpu train --devices cpu,cpu --iteration 20
      - if: runner.os == 'Windows'
        shell: cmd
        run: windows\train_ssd.bat --devices cpu,cpu --iteration 20

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: python run.py --setup dev
      - run: python run.py -m ruff check .
      - run: python run.py -m ruff format --check .
      - run: python run.py -m mypy
      - run: python run.py -m sphinx -W docs docs/_build
