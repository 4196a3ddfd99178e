"""The readers, which turn data files into conversations."""
