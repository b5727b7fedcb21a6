"""``chainer-mgpu doctor``: every check of this machine, and a proof on its devices."""
