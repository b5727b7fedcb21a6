"""Processes, shared memory, seeds and lazy names. Nothing here imports Chainer."""
