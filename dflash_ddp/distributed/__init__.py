"""The ranks of a job: how they start, their roles and devices, the links between them, and how they stop."""
