"""Progress bars, shown by rank 0 only."""

import sys
from typing import Any, Protocol

from tqdm.auto import tqdm

# Applies when stderr is not a terminal, where each refresh lengthens the log.
LOG_REFRESH_SECONDS = 30


class ProgressConfig(Protocol):
    @property
    def process_index(self) -> int: ...
    @property
    def disable_tqdm(self) -> bool | None: ...


def create_progress_bar(args: ProgressConfig, description: str, total: int, unit: str, initial: int = 0) -> tqdm:
    is_hidden = args.disable_tqdm or args.process_index > 0 or not total
    intervals = dict.fromkeys(("delay", "mininterval", "maxinterval"), LOG_REFRESH_SECONDS)
    options: dict[str, Any] = {"dynamic_ncols": True} if sys.stderr.isatty() else intervals
    return tqdm(desc=description, total=total, initial=initial, unit=unit, disable=is_hidden, leave=False, **options)
