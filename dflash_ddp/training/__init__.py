"""A training run: preflight, resume, the schedule, both roles' loops and checkpoints."""
