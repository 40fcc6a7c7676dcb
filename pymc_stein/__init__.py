"""Stein thinning and zero-variance control variates for PyMC.

Importing the package adds ``pm.stein_thin`` and ``pm.zvcv``.
"""

import lazy_loader as _lazy
import pymc as _pm

__version__ = "0.5.0"

# The names are listed in __init__.pyi, and each is imported when it is first used.
__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)

# PyMC has no plugin entry point. If it ever defines one of these names, its own stays.
vars(_pm).setdefault("stein_thin", __getattr__("stein_thin"))
vars(_pm).setdefault("zvcv", __getattr__("zvcv"))
