"""A job, stage by stage. Start with pipeline.py, which lists the stages of `train` in their order."""
