"""Speculative and plain generation."""
