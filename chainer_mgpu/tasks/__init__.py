"""Training, scoring and predicting, as the commands, the calls and the examples do them.

:mod:`.detector` and :mod:`.classifier` each have a ``make_parser`` and a ``prepare``, for a script
that adds extensions of its own.
"""
