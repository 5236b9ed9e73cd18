import os
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("JAXREG_EXAMPLES", 60)),
    database=None,
)
settings.load_profile("seeded")

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: "backend_compile" in event and _compilations.append(event)
)


@pytest.fixture
def compilations():
    """A list that grows by one entry whenever XLA compiles."""
    return _compilations


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Derivatives make large programs that run once, so XLA need not optimise them."""
    jax.config.update("jax_disable_most_optimizations", "derivatives" in request.node.name)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def reference_data():
    folder = os.environ.get("JAXREG_REFERENCE_DATA")
    if not folder:
        pytest.skip("JAXREG_REFERENCE_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture
def houses():
    """Size, bedrooms, floors and age of three houses, and their prices."""
    X = np.array([[2104, 5, 1, 45], [1416, 3, 2, 40], [852, 2, 1, 35]], dtype=float)
    return X, np.array([460.0, 232.0, 178.0])


@pytest.fixture
def homes(rng):
    """A table with a measure, a count and a label, and a y of 0, 1 or 2."""
    table = pd.DataFrame({"area": rng.uniform(0, 2, 60).round(3), "rooms": rng.integers(1, 5, 60)})
    table["town"] = rng.choice(["Bath", "Hull", "York"], 60)
    return table.assign(y=rng.binomial(2, table.area / 2))
