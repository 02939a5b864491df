"""Turning a model's calls of PyTorch into fused calls of ours, as they are made.

The model's code runs on `Value`s in place of tensors. A convolution or a batch norm does not run at once: its Value
holds a `Chain`, which later calls extend. It runs when it is complete, or when anything else needs the tensor.
`accelerate` does this on every call that has no tape, and the compile backend once, while AOTAutograd traces.
"""
