"""What all parts share: records, the run's folder, atomic files, logging, errors and FP8."""
