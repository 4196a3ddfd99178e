"""From a conversation to the text that the target would see, and the spans that it would write."""
