"""The training itself: the schedule, the trainer, the loops of both roles, and the compile warm-up."""
