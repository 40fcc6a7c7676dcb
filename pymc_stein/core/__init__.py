"""Numerical methods on arrays of draws, independent of the model and the sampler."""

import lazy_loader as _lazy

__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)
