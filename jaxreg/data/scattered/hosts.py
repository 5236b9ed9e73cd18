"""What the hosts of one run tell each other. It travels as JSON, and so holds no code."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.errors import ConvergenceError, InputError

_ERRORS = {each.__name__: each for each in (InputError, ConvergenceError, MemoryError)}


def on_every_host(work: Callable[[], Any]) -> list[Any]:
    """Return the plain data that `work` gives on each host.

    If it fails on one host, all of them raise that error. The others would otherwise wait for it.
    """
    failure = None
    try:
        message = json.dumps({"result": work()})
    except Exception as error:
        failure, message = error, json.dumps({"error": type(error).__name__, "text": str(error)})
    messages = list(map(json.loads, _gather(message.encode())))
    for host, each in enumerate(messages):
        if "error" not in each:
            continue
        if each["error"] in _ERRORS:
            raise _ERRORS[each["error"]](f"on host {host}, {each['text']}") from failure
        raise RuntimeError(f"host {host} raised {each['error']}: {each['text']}") from failure
    return [each["result"] for each in messages]


def _gather(message: bytes) -> list[bytes]:
    from jax.experimental.multihost_utils import process_allgather

    own = np.frombuffer(message, np.uint8)
    sizes = process_allgather(np.array(len(own), np.int32))
    room = max(1 << int(sizes.max()).bit_length(), 2**12)  # a few sizes, since each compiles
    everyone = process_allgather(np.pad(own, (0, room - len(own))))
    return [each[:size].tobytes() for each, size in zip(everyone, sizes, strict=True)]
