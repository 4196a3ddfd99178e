"""The use of the target's chat template, which gives each answer's serving prompt and the text that follows it."""
