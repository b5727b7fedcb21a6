"""The flags of a training script, and where the values of those left out come from."""
