"""Which items each process trains on in each update."""

import math
from typing import NamedTuple

import torch
from transformers import TrainingArguments


class Update(NamedTuple):
    """One optimizer update, as one process sees it.

    Attributes:
        batches: This process's item indices for each accumulation step. A batch may be short or empty.
        items_per_process: The update's item count divided by the process count, because gradients are averaged.
        epoch: The fractional epoch that the update completes.
    """

    batches: list[list[int]]
    items_per_process: float
    epoch: float


class BatchSchedule:
    """Visits each item exactly once in an epoch, for any number of processes.

    accelerate's data loaders pad the last batch with repeated items, which would then count twice.
    """

    def __init__(self, item_count: int, batch_size: int, seed: int, args: TrainingArguments) -> None:
        self.item_count, self.batch_size, self.args = item_count, batch_size, args
        self.seed = seed if args.data_seed is None else args.data_seed
        self.batches_per_epoch = math.ceil(item_count / (batch_size * args.world_size))
        self.updates_per_epoch = math.ceil(self.batches_per_epoch / args.gradient_accumulation_steps)
        updates_in_epochs = math.ceil(args.num_train_epochs * self.updates_per_epoch)
        self.update_count = args.max_steps if args.max_steps > 0 else updates_in_epochs
        self.epoch_count = math.ceil(self.update_count / self.updates_per_epoch)

    def list_updates(self, epoch: int) -> list[Update]:
        order = torch.randperm(self.item_count, generator=torch.Generator().manual_seed(self.seed + epoch)).tolist()
        world_size, accumulation_steps = self.args.world_size, self.args.gradient_accumulation_steps
        global_batch_size, rank_offset = self.batch_size * world_size, self.batch_size * self.args.process_index
        updates = []
        for first_batch in range(0, self.batches_per_epoch, accumulation_steps):
            end_batch = min(first_batch + accumulation_steps, self.batches_per_epoch)
            start, end = first_batch * global_batch_size, end_batch * global_batch_size
            batch_starts = range(start + rank_offset, end, global_batch_size)
            batches = [order[batch_start : batch_start + self.batch_size] for batch_start in batch_starts]
            items_per_process = (min(end, self.item_count) - start) / world_size
            updates.append(Update(batches, items_per_process, epoch + end_batch / self.batches_per_epoch))
        return updates
