"""Driving one of our own engine's batches."""

from collections import deque


def answer_all(batch, requests):
    """In the order in which they ended."""
    waiting, ended = deque(requests), []
    while len(ended) < len(requests):
        ended += batch.advance(waiting)
    return ended
