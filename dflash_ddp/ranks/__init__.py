"""Processes and what joins them: topology, groups, the watch on each other's health, the compile cache."""
