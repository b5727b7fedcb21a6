"""The SSD networks, with their default boxes, loss and first weights."""
