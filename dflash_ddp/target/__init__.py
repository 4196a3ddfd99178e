"""The model to be served: loading it, and reading its hidden states."""
