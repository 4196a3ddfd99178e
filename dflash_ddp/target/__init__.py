"""The target, which is the model to be served: loading it, and turning a row into its features.

Start with `prefill.py`. It runs transformers' own layers, or hands the row to `fast.py`, which calls `kernels.py`.
`self_check.py` builds a target and compares it with the reference model, which is transformers' model left unchanged.
"""
