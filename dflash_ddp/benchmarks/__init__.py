"""Measurements: the benchmarks that the manual documents, and the rates that `plan` projects from."""
