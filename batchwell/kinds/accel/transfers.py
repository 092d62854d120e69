"""Moves arrays to a device and back. On a GPU a thread's copies overlap the others' kernels."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

_this_thread = threading.local()


def configure_cudnn() -> None:
    """Change two of torch's defaults, for the whole process."""
    # Hopper cards prefer cuDNN's attention. It builds a plan for each new shape, and nearly every
    # micro-batch or decoding step has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Otherwise a convolution at fp32 keeps only 10 bits of each input's fraction.
    torch.backends.cudnn.allow_tf32 = False


@contextmanager
def running(device: torch.device) -> Iterator[None]:
    """Enter inference mode, and on a GPU this thread's own CUDA stream."""
    with torch.inference_mode(), _own_stream() if device.type == "cuda" else nullcontext():
        yield


def send(array: NDArray[Any], device: torch.device) -> Tensor:
    """Returns before the copy has ended. torch keeps and reuses the pinned buffers."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def fetch(tensor: Tensor) -> Tensor:
    """Copy to the CPU as fp32. A micro-batch waits for the GPU here, on its own stream alone."""
    found = tensor.float().to("cpu", non_blocking=True)
    if tensor.is_cuda:
        torch.cuda.current_stream().synchronize()
    return found


def _own_stream() -> Any:
    if not hasattr(_this_thread, "stream"):
        _this_thread.stream = torch.cuda.Stream()
    _this_thread.stream.wait_stream(torch.cuda.default_stream())  # The weights were copied there.
    return torch.cuda.stream(_this_thread.stream)
