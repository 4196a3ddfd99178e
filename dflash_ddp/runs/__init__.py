"""What a run keeps in its folder between starts: checkpoints, the rules for resuming, and the migrations."""
