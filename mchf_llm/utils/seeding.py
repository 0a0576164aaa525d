"""Independent random number streams derived from a run's seed.

Each prompt has its own streams, so its samples depend neither on its batch nor on the number of processes.
"""

from enum import IntEnum, auto

import numpy as np


class Stream(IntEnum):
    """Append only: the names are stored with completions, and the order determines the seeds."""

    PROMPT_ORDER = auto()
    POOL = auto()
    MOVES = auto()
    DISTILLATION = auto()
    EVALUATION = auto()
    WALK = auto()
    DIAGNOSIS = auto()
    BEST_OF = auto()
    KL_CONTROL = auto()


def derive_seed(seed: int, stream: Stream, step: int = 0, prompt: int = 0) -> int:
    """Return the seed for one stream, step and prompt index. Step 0 is the reference model."""
    return int(np.random.SeedSequence([seed, stream, step, prompt]).generate_state(1, np.uint64)[0])
