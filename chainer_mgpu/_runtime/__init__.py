"""Processes, shared memory and seeds for the other packages. Nothing here imports Chainer."""
