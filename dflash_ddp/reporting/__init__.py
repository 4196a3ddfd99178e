"""Metrics, trackers, the report and the model card."""
