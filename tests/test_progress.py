"""A fit that lasts shows a bar in a terminal, and Ctrl-C stops it."""

import _thread
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import jaxreg
from jaxreg import progress
from jaxreg.linalg.blocks import DenseBlock

CALLS = {
    "fit": lambda X, y: jaxreg.fit(X, y, loss=jaxreg.Logistic()),
    "path": lambda X, y: jaxreg.path(X, y, lambdas=5),
    "tune": lambda X, y: jaxreg.tune(X, y, lambdas=5),
    "stream": lambda X, y: jaxreg.fit_batches([(X, y), (X, y)]),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("is_terminal", "seconds"), [(True, 0), (False, 0), (True, 1e9)])
def test_the_bar_needs_a_terminal_and_a_wait(rng, monkeypatch, capsys, call, is_terminal, seconds):
    monkeypatch.setattr(progress, "QUIET_SECONDS", seconds)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    CALLS[call](rng.standard_normal((200, 3)), rng.integers(2, size=200))
    shown = capsys.readouterr()
    assert ("fitting: " in shown.err, shown.out) == (is_terminal and not seconds, "")


def test_an_interrupt_stops_a_pass_and_gives_back_the_cores(rng, monkeypatch):
    X, y = rng.standard_normal((400_000, 10)), rng.integers(2, size=400_000)
    threads = {each["filepath"]: each["num_threads"] for each in threadpool_info()}
    matvec, calls = DenseBlock.matvec, iter(range(10**6))

    def press(block, w):
        if next(calls) == 40:
            _thread.interrupt_main()
        return matvec(block, w)

    with monkeypatch.context() as patch:
        patch.setattr(DenseBlock, "matvec", press)
        with pytest.raises(KeyboardInterrupt):
            CALLS["fit"](X, y)
    assert threads.items() <= {(e["filepath"], e["num_threads"]) for e in threadpool_info()}
    assert np.isfinite(CALLS["fit"](X, y).coef).all()
