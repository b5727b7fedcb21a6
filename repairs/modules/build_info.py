"""ChainerX's compiled core is not built."""

build_chainerx = False
