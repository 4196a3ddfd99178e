"""The drafter: its model, its losses, its optimizer and its file format. Nothing here knows of ranks.

Start at `learner.py` for training, and at `drafting.py` for decoding. `kinds/` holds all that differs between DFlash,
DFlash2 and DSpark.
"""
