"""Pictures, plots and tables that show users' class names, in any script."""

DRAWING_COMMENT = b"Drawn by chainer-mgpu"  # in each JPEG that we draw on, which is then no data
