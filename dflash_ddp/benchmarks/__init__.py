"""The documented benchmarks, and the planner."""
