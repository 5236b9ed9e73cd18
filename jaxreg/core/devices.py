"""Finding the device that the user names."""

import re
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

from jaxreg.core.deferred import (
    jax,
)
from jaxreg.errors import InputError


def find_device(device: Any) -> Any:
    """A JAX device from "cpu", "gpu" or "tpu", with a number as in "gpu:1". None stays None."""
    if device is None or isinstance(device, jax.Device):
        return device
    if not (parts := re.fullmatch(r"(cpu|gpu|cuda|tpu)(?::(\d+))?", str(device).lower())):
        raise InputError(f'device must be "cpu", "gpu", "gpu:1" or a JAX device, not {device!r}')
    kind, number = parts[1], int(parts[2] or 0)
    try:
        found = jax.local_devices(backend=kind)
    except RuntimeError:
        found = []
    if number >= len(found):
        present = ", ".join(f"{each.platform}:{at}" for at, each in enumerate(jax.local_devices()))
        remedy = ". For an NVIDIA GPU, install jaxreg[cuda]" * (not found and kind != "tpu")
        raise InputError(f"there is no device {device!r} here; JAX finds {present}{remedy}")
    return found[number]


def is_accelerator(device: Any) -> bool:
    return device is not None and device.platform != "cpu"


def on_cpu() -> AbstractContextManager[Any]:
    """A context for small programs, which a CPU finishes before a GPU has got going."""
    return nullcontext() if (cpu := _spare_cpu()) is None else jax.default_device(cpu)


@cache
def _spare_cpu() -> Any:
    """The CPU, if JAX has one and it is not the default device already."""
    with suppress(RuntimeError):  # JAX_PLATFORMS may leave it out
        return None if jax.default_backend() == "cpu" else jax.local_devices(backend="cpu")[0]
