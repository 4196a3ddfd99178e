"""Decisions that are made before a run: its settings, whether it fits in memory, and what it will cost."""
