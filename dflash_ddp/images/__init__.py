"""Images in prompts: how text and token ids stand for them, where their bytes are kept, and their processing."""
