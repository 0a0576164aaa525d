"""Large pools need O(K²) memory for a bounded number of prompts at a time."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from mchf_llm import DiagnoseConfig
from mchf_llm.analysis import diagnosis
from mchf_llm.chain import chunking, rules
from mchf_llm.chain.jackknife import estimate_pool_errors
from mchf_llm.chain.resampling import build_pool_state
from mchf_llm.chain.seminorm import compute_seminorm, find_strongest_cycle
from tests.chain.problems import sample_antisymmetric


class AllocationCounter(TorchFunctionMode):
    """Counts the distinct storages that torch functions return. It keeps them alive, so no address is reused."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.storages[result.untyped_storage().data_ptr()] = result.untyped_storage()
        return result

    @property
    def total_bytes(self):
        return sum(storage.nbytes() for storage in self.storages.values())


@pytest.mark.parametrize("function", [compute_seminorm, find_strongest_cycle])
def test_karp_allocates_quadratic_memory_in_total(function):
    """Heap fragmentation can prevent the reuse of freed temporaries, so their total size matters, not their peak."""
    utility = sample_antisymmetric(128)
    with AllocationCounter() as counter:
        function(utility)
    assert counter.total_bytes < 10 * utility.nbytes


def test_jackknife_processes_prompts_in_chunks_with_the_same_result(monkeypatch):
    zeros, batch_sizes = torch.zeros(5, 4, dtype=torch.float64), set()
    state = build_pool_state(sample_antisymmetric(8, batch=(5,)), zeros, zeros)
    expected = estimate_pool_errors(rules.mchf, state)

    def record_batch_size(state):
        batch_sizes.add(len(state.utility))
        return rules.mchf(state)

    monkeypatch.setattr(chunking, "MAX_CHUNK_ELEMENTS", 2 * 4 * 4)
    torch.testing.assert_close(estimate_pool_errors(record_batch_size, state), expected)
    assert batch_sizes == {1, 2}


def test_diagnosis_solves_prompts_in_chunks_with_the_same_result(monkeypatch):
    # The size of a simulated pool does not depend on K.
    metrics = {"num_generations": 8, "ess": 8.0, "pool_bias": 0.0}
    monkeypatch.setattr(diagnosis, "_simulate_first_step", lambda *arguments: metrics)
    lengths = torch.arange(20.0, dtype=torch.float64).view(5, 4) % 3
    judged = diagnosis.JudgedCompletions(list("vwxyz"), [list("abcd")] * 5, lengths, sample_antisymmetric(4, 0, (5,)))
    args, solve, element_counts = DiagnoseConfig(num_generations=4), diagnosis.solve, set()
    expected = diagnosis.compute_diagnosis(judged, args)

    def record_element_count(log_odds, **options):
        element_counts.add(log_odds.numel())
        return solve(log_odds, **options)

    monkeypatch.setattr(chunking, "MAX_CHUNK_ELEMENTS", 2 * 4 * 4)
    monkeypatch.setattr(diagnosis, "solve", record_element_count)
    actual = diagnosis.compute_diagnosis(judged, args)
    assert max(element_counts) == 2 * 4 * 4
    assert actual["cycles"] == expected["cycles"]
    for key in ("seminorm", "reward_range", "cyclic_triples", "distances", "length", "betas"):
        torch.testing.assert_close(actual[key], expected[key])
