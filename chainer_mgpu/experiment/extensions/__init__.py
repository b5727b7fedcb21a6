"""The trainer extensions that print, and that fill a result folder."""
