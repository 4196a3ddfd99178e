"""What all packages share: records, the run's folder, atomic files, logging, errors and numerics."""
