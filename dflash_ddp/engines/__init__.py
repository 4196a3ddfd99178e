"""All that we know of vLLM and SGLang."""
