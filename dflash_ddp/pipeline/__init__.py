"""A training run: the schedule, the transport, both roles' loops and the checkpoints."""
