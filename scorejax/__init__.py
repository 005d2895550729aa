"""Score matching, log-density Hessians, SNORE restoration and Langevin sampling in JAX."""

import lazy_loader

# The public names are listed in `__init__.pyi`, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
