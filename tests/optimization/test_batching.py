from types import SimpleNamespace

import pytest
import torch

from mchf_llm.optimization.batching import BatchSchedule


def build_schedule(item_count, **options):
    defaults = {"world_size": 1, "process_index": 0, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    args = SimpleNamespace(**defaults | {"max_steps": -1, "data_seed": None} | options)
    return BatchSchedule(item_count, batch_size=2, seed=7, args=args)


@pytest.mark.parametrize(("data_seed", "expected_seed"), [(None, 7 + 3), (0, 3)])
@pytest.mark.parametrize(("item_count", "world_size", "accumulation_steps"), [(11, 1, 2), (11, 2, 2), (1, 3, 1)])
def test_epoch_visits_each_item_once_in_seeded_order(
    item_count, world_size, accumulation_steps, data_seed, expected_seed
):
    options = {"world_size": world_size, "gradient_accumulation_steps": accumulation_steps, "data_seed": data_seed}
    schedules = [build_schedule(item_count, process_index=rank, **options) for rank in range(world_size)]
    order = []
    for updates in zip(*(schedule.list_updates(epoch=3) for schedule in schedules), strict=True):
        global_batches = zip(*(update.batches for update in updates), strict=True)
        indices = [index for batches in global_batches for batch in batches for index in batch]
        assert {update.items_per_process for update in updates} == {len(indices) / world_size}
        order += indices
    assert order == torch.randperm(item_count, generator=torch.Generator().manual_seed(expected_seed)).tolist()
    assert updates[0].epoch == 4


@pytest.mark.parametrize(("options", "expected"), [({"num_train_epochs": 1.5}, (8, 2)), ({"max_steps": 11}, (11, 3))])
def test_update_count_follows_epochs_or_max_steps(options, expected):
    schedule = build_schedule(9, **options)
    assert (schedule.update_count, schedule.epoch_count) == expected
