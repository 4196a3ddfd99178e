"""From a command line to settings, and from an outcome to an exit code."""
