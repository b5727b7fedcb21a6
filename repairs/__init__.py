"""Build-time code: fetch Chainer and ChainerCV, repair them, and lay them out for the wheel.

Neither installs with today's tools, so neither can be an ordinary dependency. ``setup.py`` is
the only caller; nothing here is installed, apart from what ``modules/`` adds to them.
"""
