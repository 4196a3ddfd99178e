"""The `refresh` command, which fine-tunes a drafter on new data and keeps the result only if it is better."""
