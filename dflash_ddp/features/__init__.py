"""Where a drafter's hidden states come from."""
