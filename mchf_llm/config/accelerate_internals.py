"""The private accelerate API that the configs and the optimization loop need, behind a check that fails loudly."""

import accelerate
from accelerate.state import AcceleratorState


def reset_accelerator_state() -> None:
    """Clear the precision and plugins that accelerators share. The process group and the device are kept."""
    reset_state = getattr(AcceleratorState, "_reset_state", None)
    if reset_state is None:
        raise RuntimeError(
            f"accelerate {accelerate.__version__} has no AcceleratorState._reset_state; "
            "install a version in the range that mchf-llm requires"
        )
    reset_state()
