"""A detector with a feature pyramid and no default boxes, which trains on crops."""
