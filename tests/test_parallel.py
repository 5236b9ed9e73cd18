"""Fits beside other threads, forks and BLAS's own threads."""

import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import parallel


def test_threads_that_update_one_summary_lose_no_rows(rng):
    X, y, summary = rng.normal(size=(200, 500, 3)), rng.normal(size=(200, 500)), jaxreg.RowSummary()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(summary.update, X, y))
    summary = pickle.loads(pickle.dumps(summary)).update(X[0], y[0], weights=np.zeros(500))
    assert summary.n_obs == 100_000
    assert_allclose(jaxreg.fit_batches(summary).coef, jaxreg.fit(np.vstack(X), y.ravel()).coef)


def test_a_pass_does_not_wait_for_one_in_another_thread():
    both = threading.Barrier(2, timeout=20)

    def run(_):
        return parallel.map_reduce(lambda at: at or both.wait() * 0, max, range(64))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, range(2))) == [63, 63]


FORK = """
import os, signal, threading
import numpy as np, jaxreg
from threadpoolctl import threadpool_info
from jaxreg.parallel import borrowed_cores

X = np.random.default_rng(0).normal(size=(400_000, 10))
expected, pools = jaxreg.fit(X, X[:, 0] ** 2).coef, threadpool_info()
is_inside, may_leave = threading.Event(), threading.Event()

def hold():
    with borrowed_cores():
        is_inside.set()
        may_leave.wait()

threading.Thread(target=hold).start()
is_inside.wait()
if not (child := os.fork()):
    signal.alarm(30)
    is_right = np.allclose(jaxreg.fit(X, X[:, 0] ** 2).coef, expected, 1e-12, 0)
    os._exit(0 if is_right and threadpool_info() == pools else 1)
may_leave.set()
raise SystemExit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_child_that_is_forked_during_a_fit_can_fit():
    assert subprocess.run([sys.executable, "-c", FORK], timeout=60).returncode == 0


class LocalLimits(threading.local):
    """A BLAS whose limit holds only in the thread that sets it, as MKL's does."""

    threads = 4

    def info(self):
        return [{"num_threads": self.threads}]

    def limit(self, limits):
        self.threads = limits
        return nullcontext()


def test_each_worker_limits_its_own_blas(monkeypatch):
    blas = LocalLimits()
    monkeypatch.setattr(parallel, "_blas", lambda: blas)
    assert parallel.map_reduce(lambda _: blas.threads, max, range(64)) == 1


@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"])
def test_the_users_limit_holds_where_blas_cannot_be_asked(monkeypatch, variable):
    blas = LocalLimits()
    blas.info = list
    monkeypatch.setattr(parallel, "_blas", lambda: blas)
    monkeypatch.setenv(variable, "1")
    used = parallel.map_reduce(lambda _: {threading.get_ident()}, set.union, range(64))
    assert used == {threading.get_ident()}
