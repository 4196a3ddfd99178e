"""The sources of a drafter's features, which are the target's hidden states, and their transport."""
