"""Generates the target's own answers to a data set, in this process or through servers."""
