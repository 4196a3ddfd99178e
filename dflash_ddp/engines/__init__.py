"""The code that starts, calls and configures inference servers: vLLM, SGLang and llama.cpp."""
