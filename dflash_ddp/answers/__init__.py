"""Working through a set of prompts: regenerating answers, and evaluating a drafter."""
