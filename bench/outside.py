"""Peers in a process of their own: R's glmnet, and adelie, which needs an older NumPy.

Each has its data before the clock starts, and its answer is fetched after the clock has stopped.
"""

import os
import subprocess
import tempfile
import weakref
from pathlib import Path

import numpy as np
from harness import BenchError, Contender
from scipy import sparse

_SCRIPTS = Path(__file__).parent / "elsewhere"


def glmnet(name="glmnet", **arrays) -> Contender:
    if sparse.issparse(arrays["X"]):
        X = arrays["X"].tocsc()
        arrays |= {"X": X.data, "rows": X.indices, "starts": X.indptr}
    lack = "Rscript with glmnet (Debian's r-cran-glmnet) is not installed"
    return _contender(name, ["Rscript", _SCRIPTS / "glmnet.R"], lack, arrays)


def adelie(name="adelie", **arrays) -> Contender:
    python = os.environ.get("ADELIE_PYTHON", ".venv-adelie/bin/python")
    lack = "ADELIE_PYTHON names no Python that has adelie"
    return _contender(name, [python, _SCRIPTS / "with_adelie.py"], lack, arrays)


def _contender(name, command, lack, arrays) -> Contender:
    try:
        return Contender(name, [_Server(command, arrays).fit], is_rough=True)
    except (OSError, BenchError):
        return Contender(name, [], f"not run: {lack}")


class _Server:
    def __init__(self, command, arrays):
        self._folder, pipe = tempfile.TemporaryDirectory(), subprocess.PIPE
        for name, values in arrays.items():
            np.ravel(values, "F").astype(float).tofile(Path(self._folder.name, name))
        self._process = subprocess.Popen(
            [*command, self._folder.name],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        weakref.finalize(self, self._process.communicate)
        self._count = len(arrays["lambdas"])
        self._await()

    def fit(self):
        self._ask("fit")
        return self

    def __array__(self, dtype=None, copy=None):
        self._ask("save")
        return np.fromfile(Path(self._folder.name, "answer")).reshape(self._count, -1).squeeze()

    def _ask(self, request):
        print(request, file=self._process.stdin, flush=True)
        self._await()

    def _await(self):
        if not self._process.stdout.readline():
            raise BenchError(f"{self._process.args[1]} has stopped")
