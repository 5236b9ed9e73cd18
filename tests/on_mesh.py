"""One process of a sharded run: python on_mesh.py DEVICES [PORT RANK]. JAX must start afresh."""

import re
import sys
from functools import partial
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from streams import MODELS, assert_same, table

import jaxreg


def own(*arrays):
    """This host's rows, of which the first host has far fewer."""
    rows = (
        slice(None)
        if jax.process_count() == 1
        else [slice(101), slice(101, None)][jax.process_index()]
    )
    return [each[rows] for each in arrays]


def fits(mesh):
    for name, (target, keywords) in MODELS.items():
        X, targets, weights = table(offset=1e9 * (name != "no intercept"))
        *sharded, share = jaxreg.shard(*own(X, targets[target], weights), mesh=mesh)
        expected = jaxreg.fit(X, targets[target], weights=weights, **keywords)
        assert_same(jaxreg.fit(*sharded, weights=share, **keywords), expected)
    X[700, 2] = np.nan
    with pytest.raises(
        jaxreg.InputError, match=r"in the shard that starts at row \d+, X holds NaN"
    ):
        jaxreg.fit(*jaxreg.shard(*own(X, targets["y"]), mesh=mesh)[:2])


def disagreements():
    """Two hosts that give their rows differently."""
    X, targets, _ = table()
    is_second, frame = jax.process_index(), pd.DataFrame(X, columns=list("abcd"))
    own_frame, y, labels = own(frame, targets["y"], targets["labels"])
    mixed = own_frame[list("cbda")] if is_second else own_frame
    *sharded, weights = jaxreg.shard(mixed, y)
    assert_same(jaxreg.fit(*sharded, weights=weights), jaxreg.fit(X, targets["y"]))
    with pytest.raises(jaxreg.InputError, match="hosts differ in the columns of X"):
        jaxreg.shard(own_frame.add_prefix("_" * is_second), y)
    with pytest.raises(jaxreg.InputError, match="hosts differ in the shape of a row of X"):
        jaxreg.shard(own_frame.to_numpy()[:, is_second:], y)
    with pytest.raises(jaxreg.InputError, match="on host 1, X has 902 rows, y 901"):
        jaxreg.shard(own_frame, y[is_second:])

    *sharded, weights = jaxreg.shard(own_frame, labels.astype(np.int8 if is_second else float))
    found = jaxreg.solve(*sharded, weights=weights, loss=jaxreg.Softmax()).params.w
    assert_allclose(found, jaxreg.fit(X, targets["labels"], loss=jaxreg.Softmax()).coef, rtol=1e-9)


def pure(mesh, rows, jobs):
    X, targets, weights = table(rows)
    start = jaxreg.Params(np.zeros(4), 0.0)
    known = {
        "solve": ("y", lambda *data, **more: jaxreg.solve(*data, **more).params),
        "logistic": (
            "binary",
            lambda *data, **more: jaxreg.solve(*data, loss=jaxreg.Logistic(), **more).params,
        ),
        "train": ("y", lambda *data, **more: jaxreg.train(start, *data, 0.1, 20, **more)[0]),
    }
    for target, job in map(known.get, jobs):
        *sharded, share = jaxreg.shard(*own(X, targets[target], weights), mesh=mesh)
        program = jax.jit(job).lower(*sharded, weights=share).compile()
        moved = re.findall(
            r"\[([\d,]*)\]\S* (?:all-\w[\w-]*|collective-permute)\(", program.as_text()
        )
        assert 0 < max(np.prod([*map(int, filter(None, each.split(",")))]) for each in moved) < 200
        found = np.append(*map(np.asarray, program(*sharded, weights=share)))
        assert_allclose(found, np.append(*job(X, targets[target], weights=weights)), rtol=1e-10)


if __name__ == "__main__":
    devices, *rest = map(int, sys.argv[1:])
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_enable_x64", True)
    if rest:
        address = f"127.0.0.1:{rest[0]}"
        jax.distributed.initialize(
            address,
            2,
            rest[1],
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        with mock.patch("pickle.loads", side_effect=AssertionError("hosts must not unpickle")):
            fits(None)
        disagreements()
        pure(None, 1003, ["solve", "train"])
    else:
        mesh = partial(jax.make_mesh, (devices // 2, 2), ("a", "b"))
        fits(mesh())
        pure(mesh(axis_types=(jax.sharding.AxisType.Explicit,) * 2), 1003, ["solve", "train"])
        pure(mesh(axis_types=(jax.sharding.AxisType.Auto,) * 2), 1_100_001, ["logistic", "train"])
        X, targets, _ = table(1000)
        half = jax.device_put(X, jax.NamedSharding(mesh(), jax.P("a")))  # two copies of each shard
        assert_same(jaxreg.fit(half, targets["y"]), jaxreg.fit(X, targets["y"]))
    print("passed")
