"""Capturing a decode step in a CUDA graph, so that one launch replaces thousands."""

import warnings
from collections.abc import Callable, Hashable
from functools import cache

import torch

# A capture cannot release cached blocks, so its activations must fit in the memory that the driver has left.
MIN_CAPTURE_BYTES = 4 * 2**30


class GraphCache:
    """One graph per key. A graph keeps the addresses of its tensors, so the cache must not outlive them.

    Never evict a single graph: that frees the capture stream's cuBLAS workspace, which the others still use.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def run_step(self, key: Hashable, step: Callable[[], None]) -> None:
        """Execute `step` once. It must read and write only tensors that exist before the first call with `key`."""
        if graph := self._graphs.get(key):
            graph.replay()
            return
        stream = _get_capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # The eager call does the work, and triggers lazy initialization. The capture only records.
            step()
            if torch.cuda.mem_get_info()[0] < MIN_CAPTURE_BYTES:
                torch.cuda.empty_cache()
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as a collective's watchdog, may call CUDA during the capture.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self._graphs[key] = graph


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """Each stream has its own cuBLAS workspace and cached blocks, so all captures share one."""
    return torch.cuda.Stream()


def require_no_host_read(step: Callable[[], None]) -> None:
    """Execute `step`, and raise `RuntimeError` if it waits for the device. That is safer than a failed capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
