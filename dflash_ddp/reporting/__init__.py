"""What a run tells its user: the metrics, the report, the model card, and advice on what to do next."""
