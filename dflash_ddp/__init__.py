"""Train DFlash drafters. The public surface is the commands, their keys and their files: see docs/reference.md."""
