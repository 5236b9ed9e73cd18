"""Check and benchmark jaxreg on JAX's default device, from a bare checkout: python bench/gpu.py"""

import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
_SECONDS = 360  # no case starts after this, so that all is over in eight minutes


def main() -> None:
    deadline = time.monotonic() + _SECONDS
    sys.path += [str(ROOT), str(ROOT / "tests")]
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch and CuPy need room too
    import run

    run.unpin_blas()
    import device_checks
    import jax

    device, failures = jax.devices()[0], 0
    print(f"On {device.device_kind}." + " There is no GPU here." * (device.platform == "cpu"))
    for name, check in device_checks.CHECKS.items():
        try:
            with device_checks.as_accelerator():
                check(device)
            print(f"passed: {name}")
        except Exception as error:
            print(f"FAILED: {name}: {error!r}")
            failures += 1
    run.benchmark(ROOT / "configs/bench/gpu.toml", ROOT / "bench/results", deadline)
    if failures:
        raise SystemExit(f"{failures} of the checks failed")


if __name__ == "__main__":
    main()
