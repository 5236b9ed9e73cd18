import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from streams import MODELS, assert_same, table

import jaxreg
from jaxreg import InputError, RowSummary, fit, fit_batches
from jaxreg.data import sources
from jaxreg.data.splits import StreamFolds
from jaxreg.solvers import huber

CUTS = [0, 1, 3, 3, 250, 251, 700]


@pytest.fixture(autouse=True, scope="module")
def batches_stay_apart():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "_JOINED_CELLS", 0)
        yield


def cut(*columns, cuts=CUTS):
    ends = zip([0, *cuts], [*cuts, len(columns[0])], strict=True)
    return [tuple(each[start:stop] for each in columns) for start, stop in ends]


class Counted:
    def __init__(self, batches):
        self.batches, self.passes = batches, 0

    def __call__(self):
        self.passes += 1
        return iter(self.batches)


@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize("name", MODELS)
def test_a_stream_gives_the_fit_in_memory(name, offset):
    offset *= name != "no intercept"
    (X, targets, weights), (target, keywords) = table(offset=offset), MODELS[name]
    batches = Counted(cut(X, targets[target], weights)[::-1])
    assert_same(
        fit_batches(batches, **keywords), fit(X, targets[target], weights=weights, **keywords)
    )
    assert batches.passes == 1 or "loss" in keywords


@given(
    cuts=st.lists(st.integers(0, 300), max_size=12).map(sorted),
    order=st.randoms(),
    offset=st.sampled_from([0, 1e4, 1e9]),
    drift=st.sampled_from([0, 100]),
    penalty=st.sampled_from([None, jaxreg.L2(0.5), jaxreg.L1(0.2)]),
)
def test_one_pass_whatever_the_batches(cuts, order, offset, drift, penalty):
    X, targets, weights = table(300, offset)
    X = X + drift * np.linspace(0, 1, 300)[:, None]
    order.shuffle(batches := cut(X, targets["y"], weights, cuts=cuts))
    expected = fit(X, targets["y"], weights=weights, penalty=penalty)
    assert_same(fit_batches(iter(batches), penalty=penalty), expected)


def test_awkward_columns_in_one_pass(rng):
    X = rng.standard_normal((1003, 3))
    dummies = np.eye(3)[np.arange(1003) * 3 // 1003]
    for design in (
        np.hstack([X, X[:, :1], dummies, 0 * X + 0.1]),
        X * [1e8, 1, 1e-8],
        rng.random((7, 30)),
    ):
        y = design @ (1 / design.max(axis=0)) + 2
        for target in y, y + rng.standard_normal(len(y)):
            found, expected = fit_batches(iter(cut(design, target))), fit(design, target)
            assert found.rank == expected.rank
            assert_allclose(
                *(each.coef * design.max(axis=0) for each in (found, expected)), 1e-10, 1e-14
            )
    wide = {"penalty": jaxreg.L1(0.01)}
    assert_allclose(
        fit_batches(cut(design, target), **wide).coef, fit(design, target, **wide).coef, 1e-10
    )


def test_a_column_that_dwarfs_the_rest_does_not_hide_their_error(rng):
    X = rng.standard_normal((1003, 4)) + np.linspace(0, 1e9, 1003)[:, None] * [1, 0, 0, 0]
    y = X @ [1, 2, 3, 4] + rng.standard_normal(1003)
    assert_same(fit_batches(cut(X, y)), fit(X, y))
    with pytest.raises(InputError, match="another pass"):
        fit_batches(iter(cut(X, y)))


def test_ill_conditioned_columns_are_refined_or_refused(rng):
    x = np.repeat(np.arange(1990.0, 2020), 30)
    y, keywords = np.sin(x / 9) + rng.standard_normal(900), {"features": jaxreg.Polynomial(5)}
    batches = cut(x, y, cuts=list(range(0, 900, 30)))
    assert_same(fit_batches(batches, **keywords), fit(x, y, **keywords))
    with pytest.raises(InputError, match=r"another pass.*only once"):
        fit_batches(iter(batches), **keywords)


@pytest.mark.parametrize(
    "keywords", [{"loss": jaxreg.Huber(1.0)}, {"cov": "HC3"}, {"missing": "mean"}]
)
def test_an_iterator_is_not_used_up_in_vain(keywords):
    batches = iter([(np.arange(9.0), np.ones(9))])
    with pytest.raises(InputError, match="only once"):
        fit_batches(batches, **keywords)
    assert next(batches)


def test_offsets_custom_losses_and_descent(rng):
    X, targets, weights = table()
    offset = rng.standard_normal(1003) / 3
    for target, keywords in [
        ("y", {"cov": "HC3"}),
        ("y", {"solver": jaxreg.GradientDescent()}),
        ("y", {"features": lambda X: np.hstack([X, np.sin(X)])}),
        ("y", {"loss": lambda prediction, y: (1 + (y - prediction) ** 2) ** 0.5}),
        ("counts", {"loss": jaxreg.Poisson()}),
    ]:
        expected = fit(X, targets[target], weights=weights, offset=offset, **keywords)
        assert_same(fit_batches(cut(X, targets[target], weights, offset), **keywords), expected)


@pytest.mark.parametrize("ties", [False, True])
def test_hubers_scale_needs_no_list_of_the_residuals(monkeypatch, ties):
    monkeypatch.setattr(huber, "_MOST_GATHERED", 5)
    X, targets, weights = table(1000)
    X, y = (X[:, 0] > 0, targets["counts"]) if ties else (X, targets["y"])
    assert_same(
        fit_batches(cut(X, y, weights), loss=jaxreg.Huber()),
        fit(X, y, weights=weights, loss=jaxreg.Huber()),
    )


@pytest.mark.parametrize(
    "keywords",
    [
        {"missing": "drop"},
        {"missing": "mean", "scale": "mean", "penalty": jaxreg.L1(0.01)},
        {"missing": "drop", "intercept": False, "categorical": "rooms"},
        {
            "missing": "drop",
            "features": jaxreg.Polynomial(2),
            "scale": "max",
            "penalty": jaxreg.L2(1),
        },
        {"missing": "drop", "loss": jaxreg.Softmax(), "penalty": jaxreg.L2(0.1)},
    ],
)
def test_levels_and_classes_that_come_late(homes, keywords):
    homes = homes.sort_values(["town", "y"], ascending=False, ignore_index=True)
    homes.loc[[0, 1, 30], "area"], homes.loc[50:53, "town"] = np.nan, None
    homes["size"] = pd.Categorical(
        np.repeat(["large", "small", "mid"], 20), ["small", "mid", "large", "huge"]
    )
    X, y = homes.drop(columns="y"), homes.y
    batches = cut(X, y, cuts=[2, 5, 21, 21, 50, 54])
    batches[2] = batches[2][0].iloc[:, ::-1], batches[2][1]
    assert_same(fit_batches(batches, **keywords), fit(X, y, **keywords))


def test_arrow_record_batches(homes):
    batches = pa.table(homes).to_batches(max_chunksize=7)
    found = fit_batches((each.drop_columns("y"), each["y"]) for each in batches)
    assert_same(found, fit(homes.drop(columns="y"), homes.y))


@pytest.mark.parametrize("name", ["lasso", "two targets", "logistic"])
def test_paths_and_folds(name):
    (X, targets, weights), (target, keywords) = table(), MODELS[name]
    keywords, y = {"penalty": jaxreg.L1(), "lambdas": 6} | keywords, targets[target]
    batches = Counted(cut(X, y, weights))
    found, expected = (
        jaxreg.path(batches, **keywords),
        jaxreg.path(X, y, weights=weights, **keywords),
    )
    assert_allclose(found.lambdas, expected.lambdas, rtol=1e-10)
    assert_allclose(found.coef, expected.coef, rtol=1e-10, atol=1e-12)
    folds = StreamFolds(3, 7).folds(0, len(y))
    assert np.bincount(folds).min() > 300
    pairs = [(folds != fold, folds == fold) for fold in range(3)]
    expected = jaxreg.tune(X, y, weights=weights, cv=pairs, **keywords)
    found = jaxreg.tune(batches, cv=3, seed=7, **keywords)
    assert_allclose(found.scores, expected.scores, rtol=1e-10)
    assert_same(found.best, expected.best)
    assert batches.passes == 2 or name == "logistic"


@pytest.mark.parametrize("cells", [0, 2**19])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda X, y: (np.where(X[2, 1] == X, np.nan, X), y),
            "in batch 6, X holds NaN at row 2, column 1",
        ),
        (lambda X, y: (X, y + np.inf), "in batch 6, y holds infinity"),
        (lambda X, y: (X[:, :3], y), "batch 6.*number of columns"),
        (lambda X, y: (X, y[1:]), "in batch 6, X has 449 rows but y has 448"),
        (lambda X, y: (X, y, -np.ones(449)), "in batch 6, weights"),
        (lambda X, y: (X, y, None, y), "batch 6.*offset"),
        (lambda X, y: X, "batch 6 must be"),
    ],
)
def test_a_fault_in_a_late_batch_names_it(monkeypatch, cells, spoil, message):
    monkeypatch.setattr(sources, "_JOINED_CELLS", cells)
    X, targets, _ = table()
    batches = cut(X, targets["y"])
    batches[6] = spoil(*batches[6])
    with pytest.raises(InputError, match=message):
        fit_batches(batches)


def test_streams_that_cannot_be_fitted(rng):
    X, targets, _ = table()
    batches, huber = cut(X, targets["y"]), {"loss": jaxreg.Huber(1.0)}
    once = iter(batches)
    for source, keywords, message in [
        ([], {}, "no rows"),
        (X, {}, "y must be an array"),
        (lambda: once, huber, "differ between passes"),
        (lambda: [(X, rng.standard_normal(1003))], huber, "differ between passes"),
        (lambda: [(X, rng.standard_normal(1003))], {"cov": "HC1"}, "differ between passes"),
        (lambda: [(X + rng.random(), X[:, 0] ** 2)], huber, "differ between passes"),
        ([(None, [1.0])], {}, "in batch 0"),
        (batches, {"loss": jaxreg.Quantile()}, "smooth losses"),
        (batches, {"features": jaxreg.RadialBasis(3)}, "learns from rows"),
        (batches, {"solver": jaxreg.GradientDescent(0.1, 5, batch_size=8)}, "one array"),
        (batches, {"loss": jaxreg.Logistic()}, "classes"),
        (cut(X, 0 * X[:, 0]), {"loss": jaxreg.Poisson()}, "zero in every row"),
        (cut(pd.DataFrame({"id": [f"r{at}" for at in range(99)]}), X[:99, 0]), {}, "free text"),
    ]:
        with pytest.raises(InputError, match=message):
            fit_batches(source, **keywords)


def test_memory_does_not_grow_and_a_buffer_may_be_reused(monkeypatch):
    monkeypatch.setattr(sources, "_JOINED_CELLS", 2**14)

    def peak(count):
        def batches():
            rng, X = np.random.default_rng(0), np.empty((200, 5))
            for _ in range(count):
                yield rng.standard_normal(out=X), X @ np.arange(5.0)

        tracemalloc.start()
        assert_allclose(fit_batches(batches).coef, np.arange(5), atol=1e-13)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(50)
    assert peak(5000) < 5000 * 200 * 5 * 8 / 20


@pytest.mark.parametrize("job", [fit, jaxreg.tune])
@pytest.mark.parametrize("loss", [jaxreg.Squared(), jaxreg.Logistic()])
def test_a_memory_map_is_not_loaded(tmp_path, rng, job, loss):
    np.save(tmp_path / "X.npy", rng.standard_normal((100_000, 60)))
    X, y = np.load(tmp_path / "X.npy", mmap_mode="r"), rng.integers(0, 2, 100_000)
    tracemalloc.start()
    job(X, y, loss=loss, **{"cv": 2, "lambdas": 1} if job is jaxreg.tune else {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4


def test_summaries_are_saved_merged_and_updated(homes, tmp_path):
    homes = homes.sort_values("town")
    X, y, path = homes.drop(columns="y"), homes.y, tmp_path / "summary.json"
    first, second = (RowSummary(jaxreg.Polynomial(2)) for _ in range(2))
    first.update(X[40:], y[40:]).save(path)
    resumed = RowSummary.load(path).update(X[25:40], y[25:40]).update(X[:0], y[:0])
    both = resumed.merge(second.update(X[:25], y[:25]))
    assert (first.n_obs, resumed.n_obs, both.n_obs) == (20, 35, 60)
    for keywords in {}, {"penalty": jaxreg.L1(0.01), "scale": "zscore", "intercept": False}:
        assert_same(
            fit_batches(both, **keywords), fit(X, y, features=jaxreg.Polynomial(2), **keywords)
        )
    assert jaxreg.path(both, lambdas=3).coef.shape == (3, 7)
    fit_batches(both).save(tmp_path / "model.json")
    assert_array_equal(
        jaxreg.load(tmp_path / "model.json").predict(X), fit_batches(both).predict(X)
    )

    with pytest.raises(InputError, match="NaN"):
        both.update(X.assign(area=np.nan), y)
    with pytest.raises(InputError, match="differ in their features"):
        both.merge(RowSummary())
    with pytest.raises(InputError, match="holds no rows"):
        fit_batches(both, loss=jaxreg.Huber())
    assert both.n_obs == 60


def test_an_interrupted_save_leaves_the_checkpoint_whole(tmp_path, monkeypatch):
    summary, path = RowSummary().update([1, 2, 3], [2, 4, 7]), tmp_path / "summary.json"
    summary.save(path)

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        summary.update([4], [9]).save(path)
    assert (RowSummary.load(path).n_obs, list(tmp_path.iterdir())) == (3, [path])


def test_text_that_is_all_missing_in_the_first_batch(homes):
    homes["town"] = homes.town.astype(object).where(homes.index >= 20, None)
    X, y = homes.drop(columns="y"), homes.y
    batches = cut(X, y, cuts=[20, 40])
    assert_same(fit_batches(batches, missing="drop"), fit(X, y))
    assert_same(fit_batches(iter(batches), categorical="town"), fit(X, y))
    with pytest.raises(InputError, match="'town' is all missing"):
        fit_batches(iter(batches), missing="drop")


def test_noise_that_dwarfs_the_coefficients_does_not_excuse_their_error(rng):
    x, keywords = np.arange(21.0), {"features": jaxreg.Polynomial(5)}
    noise = fit(x, y := 1e7 * rng.standard_normal(21), **keywords).residuals(x, y)
    y = np.polyval(np.ones(6), x) + noise
    assert_same(fit_batches([(x, y)], **keywords), fit(x, y, **keywords))


def test_summaries_of_other_targets_do_not_merge(homes):
    first, second = (
        RowSummary().update(homes.area, homes[each]) for each in (["y", "rooms"], ["rooms", "y"])
    )
    with pytest.raises(InputError, match="targets differ"):
        first.merge(second)


@pytest.mark.parametrize(("version", "dropped"), [(1, 0), (2, 1)])
def test_a_summary_of_every_version_resumes(version, dropped):
    X = pd.DataFrame({"x": [1.0, 2, 3, 4, 5, 7, 8, 9], "town": list("abbaabca")})
    y, weights = [2, 5, 7, 8, 11, 15, 20, 18], [1, 2, 1, 1, 3, 1, 2, 1]
    summary = RowSummary.load(
        Path(__file__).parents[1] / f"models/summary-v{version}.json"
    )  # six rows
    summary.update(X[6:], y[6:], weights[6:])
    assert_same(fit_batches(summary), fit(X, y, weights=weights))
    assert fit_batches(summary).summary().n_dropped == dropped
