"""Whether a forward pass is self-contained, so that it may be cut off from the user's program."""
