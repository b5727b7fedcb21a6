"""A result folder: its files, its settings and its weights."""
