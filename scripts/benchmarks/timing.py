"""Measuring time, memory and the device's peak matmul throughput."""

import resource
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from mchf_llm import MachineConfig
from mchf_llm.modeling.onednn import compute_linear

TimingSample = dict[str, float]


def read_clock() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def measure_seconds(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the duration and the result of `function()`."""
    start_time = read_clock()
    result = function()
    return read_clock() - start_time, result


class StageTimer:
    """One timing sample per training step. The time outside the instrumented methods counts as `train`."""

    def __init__(self) -> None:
        self.samples: list[TimingSample] = []
        self.start_sample()

    def start_sample(self) -> None:
        self.start_time, self.stage_seconds, self.token_count = read_clock(), Counter[str](), 0

    def time_method(
        self,
        owner: Any,
        method: str,
        stage: str,
        condition: Callable[[], bool] = lambda: True,
        count_tokens: Callable[[Any], int] = lambda result: 0,
    ) -> None:
        original = getattr(owner, method)

        def call_with_timer(*args: Any, **kwargs: Any) -> Any:
            seconds, result = measure_seconds(lambda: original(*args, **kwargs))
            self.stage_seconds.update({stage: seconds} if condition() else {})
            self.token_count += count_tokens(result)
            return result

        setattr(owner, method, call_with_timer)

    def finish_sample(self) -> None:
        seconds, stages = read_clock() - self.start_time, self.stage_seconds
        totals = {"seconds": seconds, "train": seconds - stages.total(), "new_tokens": self.token_count}
        self.samples.append({**totals, **stages, "tokens_per_second": self.token_count / stages["sample"]})
        self.start_sample()


def get_peak_gigabytes() -> float:
    """Return the peak memory of the accelerator if there is one, and otherwise of this process."""
    if torch.accelerator.is_available():
        return torch.accelerator.max_memory_allocated() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


@torch.no_grad()
def measure_matmul_flops() -> float:
    """Return the FLOP/s of a large matmul, through the faster of torch's default kernel and `compute_linear`."""
    machine = MachineConfig()
    size = 2048 if machine.use_cpu else 8192
    matrix = torch.randn(size, size, device=machine.device, dtype=machine.dtype)
    kernels: list[Callable[[], Any]] = [lambda: matrix @ matrix.T, lambda: compute_linear(matrix, matrix)]
    return 2 * size**3 / min(measure_seconds(kernel)[0] for kernel in kernels * 8)
