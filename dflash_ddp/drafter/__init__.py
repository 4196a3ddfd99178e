"""The drafter: its masks, model, loss, learner and file format. Nothing here knows of ranks."""
