"""Align language models to pairwise preferences, cycles included."""

import lazy_loader

# `__init__.pyi` lists the exports. They are imported on first use, so that `mchf --help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
