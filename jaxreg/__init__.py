"""Fast, accurate and differentiable linear models on JAX."""

from typing import Any

import lazy_loader

__version__ = "0.3.0"

# The public names are listed in __init__.pyi. Each loads on first use, so that `jaxreg --help`
# does not wait for JAX.
_load, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
_SUBMODULES = "estimators", "metrics", "plot"
__all__ = [name for name in _names if name not in _SUBMODULES]


def __getattr__(name: str) -> Any:
    value = _load(name)
    if getattr(value, "__module__", "").startswith("jaxreg.model."):
        from jaxreg.backend import load_jax

        load_jax()  # the user's own `jit` must know the losses and penalties as pytrees
    globals()[name] = value
    return value
