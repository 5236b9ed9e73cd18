import os

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from streams import MODELS, assert_same, table

import jaxreg

CHUNKS = (1, 0, 250, 2, 750)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            local_directory=str(tmp_path_factory.mktemp("dask")),
        ) as cluster,
        Client(cluster) as connected,
    ):
        yield connected


@pytest.mark.parametrize("name", ["least squares", "two targets", "lasso", "logistic", "poisson"])
def test_arrays_on_a_cluster(client, name):
    (X, targets, weights), (target, keywords) = table(offset=1e9), MODELS[name]
    y = targets[target]
    found = jaxreg.fit(
        da.from_array(X, (CHUNKS, 3)), da.from_array(y, 400), weights=weights, **keywords
    )
    assert_same(found, jaxreg.fit(X, y, weights=weights, **keywords))


def test_dataframes_whose_partitions_differ_in_their_levels(client, homes):
    homes = homes.sort_values("town", ascending=False, ignore_index=True)
    homes.loc[5, "area"] = np.nan
    homes.loc[12:23, "rooms"] = 0
    parts = dd.from_pandas(homes, npartitions=5)
    parts, homes = (each[each.rooms > 0] for each in (parts, homes))
    X, y = parts.drop(columns="y"), parts.y
    expected = jaxreg.fit(homes.drop(columns="y"), homes.y, missing="drop")
    assert_same(jaxreg.fit(X, y, missing="drop"), expected)
    assert_same(jaxreg.fit(X, homes.y.to_numpy(), missing="drop"), expected)
    assert_allclose(
        jaxreg.fit(parts[["rooms"]].values, y.values).coef, jaxreg.fit(homes.rooms, homes.y).coef
    )
    assert jaxreg.tune(X, y, missing="mean", cv=3, lambdas=4).scores.shape == (3, 4)
    with pytest.raises(jaxreg.InputError, match="in partition 0, X holds NaN"):
        jaxreg.fit(X, y)
    with pytest.raises(jaxreg.InputError, match="5 partitions but y has 2"):
        jaxreg.fit(X, y.repartition(npartitions=2))


def test_a_worker_that_dies_in_mid_fit(client, tmp_path):
    X, targets, _ = table()
    marker = tmp_path / "died"

    def fatal(block, block_id=None):
        if block_id[0] == 7 and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    rows = da.from_array(X, (50, -1)).map_blocks(fatal, meta=X[:0])
    assert_same(jaxreg.fit(rows, targets["y"]), jaxreg.fit(X, targets["y"]))
    assert marker.exists()


def test_a_y_in_memory_keeps_its_mask_and_its_labels(client, homes):
    X, y = homes[["area", "rooms"]].to_numpy(), np.ma.masked_equal(homes.y, 2)
    parts, softmax = da.from_array(X, 25), {"loss": jaxreg.Softmax()}
    assert_same(jaxreg.fit(parts, y, missing="drop"), jaxreg.fit(X, y, missing="drop"))
    assert_same(jaxreg.fit(parts, homes.town, **softmax), jaxreg.fit(X, homes.town, **softmax))
