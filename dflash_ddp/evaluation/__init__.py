"""Speculative decoding, and the acceptance length that it reaches."""
