import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from device_checks import CHECKS, as_accelerator

import jaxreg

HERE = Path(__file__).parents[1]


@pytest.mark.parametrize("name", CHECKS)
def test_the_way_of_an_accelerator(name):
    with as_accelerator():
        CHECKS[name](jax.devices()[0])


@pytest.mark.parametrize(
    ("device", "message"), [("gpu:99", "no device 'gpu:99'"), ("fast", "must be")]
)
@pytest.mark.parametrize("job", [jaxreg.fit, jaxreg.path, jaxreg.tune])
def test_an_absent_device(job, device, message):
    with pytest.raises(jaxreg.InputError, match=message):
        job([1, 2, 3], [2, 4, 7], device=device)


def run_together(*arguments):
    settings = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(HERE.parent), "no_proxy": "127.0.0.1"}
    processes = [
        subprocess.Popen(
            [sys.executable, HERE / "on_mesh.py", *map(str, each)],
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for each in arguments
    ]
    try:
        for process in processes:
            output = process.communicate(timeout=200)[0]
            assert process.returncode == 0, output
            assert "passed" in output
    finally:
        for process in processes:
            process.kill()


def test_several_devices():
    run_together([4])


def test_two_hosts():
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("JAX's CPU collectives listen at the host's name, which is not loopback here")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    run_together([2, port, 0], [2, port, 1])
