"""From a conversation to the prompts that a server would give the target, and the text that it would write."""
