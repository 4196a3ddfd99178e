"""The target's own answers."""
