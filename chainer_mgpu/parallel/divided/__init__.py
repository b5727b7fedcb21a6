"""The second way: the devices run a link, and the user's code computes the loss once."""
