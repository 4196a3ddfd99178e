"""What differs between a GPU and a CPU."""

import torch
from torch import Tensor


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def synchronize(device: torch.device) -> None:
    """Wait for this rank's own stream. Never for the whole device, where a send may be waiting for a later step."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, so that the host does not wait for the work already queued on a GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
