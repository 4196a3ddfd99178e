"""Measuring a drafter's acceptance length, and its speedup in a server."""
