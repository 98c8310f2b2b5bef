"""Every call that needs a real GPU. The rest of this package also runs on a stand-in for it."""

import gc
import os
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

HostData = bytes | NDArray[np.int32]
Captured = tuple[Callable[[], None], torch.Tensor]  # a graph's replay, and its output tensor


class Device:
    """Work is queued on the GPU and runs in order. Only `wait` holds the caller up."""

    def __init__(self) -> None:
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns unless told
        self.place = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.place)
        self.name: str = properties.name
        self.processors: int = properties.multi_processor_count

    def selected(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device, which each thread chooses for itself."""
        return torch.cuda.device(self.place)

    def staging(self, size_bytes: int) -> torch.Tensor:
        """Pinned memory, which the GPU copies from without the host waiting for it.

        PyTorch recycles these buffers, and knows not to while a copy is still queued.
        """
        return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def stage(self, data: HostData, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        source = np.frombuffer(data, np.uint8)
        staged = self.staging(len(source))
        staged.numpy()[:] = source
        return staged.view(dtype)

    def upload(self, data: HostData, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return self.stage(data, dtype).to(self.place, non_blocking=True)

    def upload_indices(self, indices: list[int]) -> torch.Tensor:
        return self.upload(array("q", indices).tobytes(), torch.int64)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the host, which holds its values only after the next `wait`."""
        staged = self.staging(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        return staged.copy_(tensor, non_blocking=True)

    def wait(self) -> None:
        """Until the queue is empty, without the GIL."""
        torch.cuda.current_stream(self.place).synchronize()

    def capture(self, works: Sequence[Callable[[], torch.Tensor]]) -> list[Captured]:
        """Record each work's launches as a CUDA graph. Give the largest work first.

        The graphs share their memory, so a result lasts only until any of them is next replayed.
        """
        gc.collect()  # destroying a forgotten graph in the middle of a capture would break it
        torch.cuda.synchronize(self.place)
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]
        captured: list[Captured] = []
        for work in works:
            # Triton's compiling and cuBLAS's setting up of a stream cannot be captured.
            with torch.cuda.stream(stream):
                work()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                result = work()
            captured.append((graph.replay, result))
        return captured

    def free_bytes(self) -> int:
        """What no program holds. Memory that PyTorch keeps for reuse counts as held."""
        return torch.cuda.mem_get_info(self.place)[0]

    def release(self) -> None:
        """Hand the memory of dropped tensors and graphs back to the driver."""
        gc.collect()
        torch.cuda.empty_cache()
