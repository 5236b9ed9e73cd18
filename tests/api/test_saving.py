"""Saved models. The files in models/ stay as they are: every later release must open them."""

import json
import os
import pickle
import re
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import InputError
from jaxreg.api import records
from jaxreg.data.missing import MissingCounts

MODELS = Path(__file__).parents[1] / "models"
FIXTURES = MODELS / "v1"

_ROW = np.arange(40)
X = pd.DataFrame({"a": np.sin(_ROW), "b": np.cos(3.0 * _ROW)})
Y = 2 * X.a - X.b + np.sin(7.0 * _ROW**2)
MIXED = X.assign(
    a=X.a.where(_ROW != 3),
    kind=np.array(["x", "y", None])[_ROW % 3],
    flag=_ROW % 5 == 0,
    day=pd.to_datetime(_ROW**2, unit="D"),
    wait=pd.to_timedelta(_ROW % 7, unit="h"),
)
KINDS = {
    "plain": (X.to_numpy(), Y, {}),
    "table": (MIXED, Y, {"missing": "mean", "cov": "HC3"}),
    "polynomial": (MIXED, Y, {"missing": "drop", "features": jaxreg.Polynomial(2, False)}),
    "fourier": (X, Y, {"features": jaxreg.Fourier(2, 5.0), "clusters": _ROW % 6}),
    "radial": (X, Y, {"features": jaxreg.RadialBasis(3, centres=np.eye(3, 2)), "scale": "zscore"}),
    "dependent": (X.assign(c=X.a + X.b), Y, {"weights": 1 + _ROW % 3}),
    "timestamps": (1.7e12 + _ROW, Y + _ROW, {}),
    "targets": (X, pd.DataFrame({"u": Y, "v": Y**2}), {"intercept": False}),
    "wide": (np.cos(np.outer(_ROW[:4], _ROW[:9])), Y[:4], {}),
    "ridge": (X, Y, {"penalty": jaxreg.L2(0.1, factors=[1, 2])}),
    "lasso": (X, Y, {"penalty": jaxreg.L1(0.1, positive=True)}),
    "huber": (X, Y, {"loss": jaxreg.Huber(), "penalty": jaxreg.ElasticNet(0.1, 0.3)}),
    "quantile": (X, Y, {"loss": jaxreg.Quantile(0.8)}),
    "logistic": (X, ["up" if each else "down" for each in Y > 0], {"loss": jaxreg.Logistic()}),
    "softmax": (X, _ROW % 3, {"loss": jaxreg.Softmax()}),
    "poisson": (X, _ROW % 4, {"loss": jaxreg.Poisson(), "offset": np.log1p(_ROW)}),
    "descent": (X, Y, {"solver": jaxreg.GradientDescent(0.1, steps=5)}),
}
SINCE_VERSION_2 = {
    "ones": (X.assign(c=1), Y, {"intercept": False, "cov": "HC1"}),
    "centred": (X.assign(a=1.7e9 + 100 * X.a), Y, {"features": jaxreg.Polynomial(3)}),
    "filled": KINDS["table"],
}
SINCE_VERSION_3 = {
    "probit": (X, np.sin(7.0 * _ROW**2) > 0, {"loss": jaxreg.Probit(), "cov": "HC1"}),
    "binomial": (X, _ROW % 5 / 4, {"loss": jaxreg.Binomial(), "weights": [4] * 40, "cov": "quasi"}),
    "counts": (X, _ROW**2 % 17, {"loss": jaxreg.NegativeBinomial()}),
    "gamma": (X, np.exp(Y), {"loss": jaxreg.Gamma()}),
    "tweedie": (X, np.exp(Y), {"loss": jaxreg.Tweedie(3)}),
    "groups": (MIXED, Y, {"missing": "drop", "penalty": jaxreg.GroupLasso(0.1)}),
    "separated": (X.assign(c=_ROW % 8 == 0), _ROW % 4, {"loss": jaxreg.Poisson()}),
}
ALL_KINDS = KINDS | SINCE_VERSION_2 | SINCE_VERSION_3


def figures(fit, inputs, options):
    """Everything that a fit can say, with the error's text where it refuses."""
    offset = {"offset": options.get("offset")}
    target = 0 if fit.coef.ndim > 1 else None
    questions = [
        lambda: fit.linear_predictor(inputs, **offset),
        lambda: fit.predict(inputs, **offset),
        lambda: fit.predict_proba(inputs),
        lambda: fit.interval(inputs, "confidence", **offset),
        lambda: fit.interval(inputs, **offset),
        lambda: fit.summary(target=target).std_error,
        lambda: fit.leverage(inputs),
        lambda: [fit.rank or 0, fit.n_obs, fit.diagnosis.stable_rate],
        lambda: [*fit.names, fit.diagnosis.verdict],
        lambda: fit.history,
    ]
    for question in questions:
        try:
            yield np.asarray(question())
        except InputError as error:
            yield np.asarray(str(error))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_loaded_model_is_the_same_to_the_bit(kind, tmp_path):
    inputs, y, options = ALL_KINDS[kind]
    fit, path = jaxreg.fit(inputs, y, **options), tmp_path / "model.json"
    fit.save(path)
    loaded, text = pickle.loads(pickle.dumps(jaxreg.load(path))), path.read_text()
    for found, right in zip(*(figures(f, inputs, options) for f in (loaded, fit)), strict=True):
        assert_array_equal(found, right, strict=True)
    assert repr(loaded.loss) == repr(fit.loss)
    json.loads(text, parse_constant=pytest.fail)  # strict JSON has no NaN
    loaded.save(str(path))
    assert path.read_text() == text


FILES = sorted(MODELS.glob("v*/*.json"))
each_file = pytest.mark.parametrize("path", FILES, ids=lambda p: f"{p.parent.name} {p.stem}")


@each_file
def test_the_files_of_every_version_open_whole(path):
    inputs, y, options = ALL_KINDS[path.stem]
    fresh = jaxreg.fit(inputs, y, **options)
    if path.parent == FIXTURES:  # which did not count filled values, and so has standard errors
        fresh = replace(fresh, _inference=replace(fresh._inference, missing_counts=MissingCounts()))
    for found, right in zip(
        *(figures(f, inputs, options) for f in (jaxreg.load(path), fresh)), strict=True
    ):
        if right.dtype.kind == "f":
            # Release 0.3.0 took the information one short Newton step before its answer.
            is_rough = (path.parent, path.stem) == (FIXTURES, "logistic")
            assert_allclose(found, right, rtol=1e-7 if is_rough else 1e-8, atol=1e-10)
        else:
            assert_array_equal(found, right)


@each_file
def test_the_format_changes_only_with_its_version(path, tmp_path):
    jaxreg.load(path).save(tmp_path / "again.json")
    old, new = (json.loads(each.read_text()) for each in (path, tmp_path / "again.json"))
    if old["version"] == 1:
        old |= {"notations": []}
        old["statistics"] |= {
            "gaps": {"type": "Gaps", "dropped": 0, "filled": 0},
            "means": None,
        }
    if old["version"] <= 2:
        old["version"] = 3
        old["statistics"]["separation"] = None
        if old["statistics"]["likelihood"]:
            old["statistics"]["likelihood"] |= {"pearson": None, "n_scales": 0}
    assert new | {"written_by": 0, "checksum": 0} == old | {"written_by": 0, "checksum": 0}


def test_every_field_of_a_saved_class_has_a_key_in_the_file():
    for _, cls, attributes in records._RECORDS:
        own = getattr(cls, "_fields", None) or [each.name for each in fields(cls)]
        assert sorted(attributes.values()) == sorted(own)


def without_points(text):
    """As jq 1.6 writes it again: 1.0 as 1, and −0.0 as -0."""
    return re.sub(r"(?<=\d)\.0(?=[,\]}])", "", text)


@each_file
def test_a_file_whose_floats_have_lost_their_points(path, tmp_path):
    (tmp_path / "jq.json").write_text(without_points(path.read_text()))
    saved = []
    for each in path, tmp_path / "jq.json":
        jaxreg.load(each).save(tmp_path / "again.json")
        saved.append((tmp_path / "again.json").read_text())
    assert saved[0] == saved[1]


@pytest.mark.parametrize("one", [1, 1.0])
def test_whole_numbers_of_the_users_own_in_such_a_file(one, tmp_path):
    options = {"features": jaxreg.Fourier(1, 5 * one), "penalty": jaxreg.ElasticNet(one / 8, one)}
    fit, path = jaxreg.fit(X, Y, **options), tmp_path / "model.json"
    fit.save(path)
    path.write_text(without_points(path.read_text()))
    assert_array_equal(jaxreg.load(path).predict(X), fit.predict(X))


def test_labels_of_numpys_string_dtype(tmp_path):
    labels = np.array(["down", "up"], np.dtypes.StringDType())[(Y > 0).astype(int)]
    fit = jaxreg.fit(X, labels, loss=jaxreg.Logistic())
    fit.save(tmp_path / "model.json")
    assert jaxreg.load(tmp_path / "model.json").predict(X).tolist() == fit.predict(X).tolist()


def test_the_file_does_not_grow_with_the_rows(tmp_path, rng):
    sizes = []
    for n in 300, 30_000:
        rows = rng.normal(size=(n, 120))
        fit = jaxreg.fit(rows, rng.normal(size=n), weights=rng.random(n))
        fit.save(tmp_path / "model.json")
        assert_array_equal(jaxreg.load(tmp_path / "model.json").interval(rows), fit.interval(rows))
        sizes.append((tmp_path / "model.json").stat().st_size)
    assert sizes[1] < 1.02 * sizes[0]


@pytest.mark.parametrize(
    "labels", [[False, True], [0.5, 2.0], np.array([0, 9], "M8[D]"), ["é", "☃"]]
)
def test_labels_keep_their_type(labels, tmp_path):
    fit = jaxreg.fit(X, np.array(labels)[(Y > 0).astype(int)], loss=jaxreg.Logistic())
    fit.save(tmp_path / "model.json")
    assert_array_equal(jaxreg.load(tmp_path / "model.json").predict(X), fit.predict(X), strict=True)


@given(st.data())
def test_any_damage_is_noticed_or_harmless(tmp_path_factory, data):
    text = (FIXTURES / "table.json").read_bytes()
    at = data.draw(st.integers(0, len(text) - 3))
    patch = data.draw(st.sampled_from([b"", b"7", b"\xff", b'"', None]))
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(text[:at] if patch is None else text[:at] + patch + text[at + 1 :])
    try:
        found = jaxreg.load(path)
    except InputError:
        return
    assert_array_equal(found.interval(MIXED), jaxreg.load(FIXTURES / "table.json").interval(MIXED))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "version 4, from a newer jaxreg"),
        ({"intercept": 0.0}, "damaged or has been edited"),
        ({"format": "other"}, "not a saved jaxreg model"),
    ],
)
def test_a_wrong_file_says_why(change, message, tmp_path):
    document, path = json.loads((FIXTURES / "plain.json").read_text()), tmp_path / "model.json"
    path.write_text(json.dumps(document, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert jaxreg.load(path).n_obs == 40
    path.write_text(json.dumps(document | change))
    with pytest.raises(InputError, match=message):
        jaxreg.load(path)


class Squared(jaxreg.Squared):
    pass


@pytest.mark.parametrize(
    "options", [{"features": np.exp}, {"loss": lambda z, y: (z - y) ** 2}, {"loss": Squared()}]
)
def test_code_is_not_saved(options, tmp_path):
    with pytest.raises(InputError, match="your own function"):
        jaxreg.fit(X, Y, **options).save(tmp_path / "model.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_save_leaves_the_earlier_file(failure, tmp_path, monkeypatch):
    def fail(_):
        raise failure

    path, link = tmp_path / "model.json", tmp_path / "link.json"
    path.write_text("earlier")
    path.chmod(0o600)
    link.symlink_to(path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(failure):
            jaxreg.fit(X, Y).save(link)
    assert (path.read_text(), len(list(tmp_path.iterdir()))) == ("earlier", 2)
    jaxreg.fit(X, Y).save(link)
    assert (jaxreg.load(path).n_obs, path.stat().st_mode & 0o777) == (40, 0o600)
