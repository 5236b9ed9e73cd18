"""Far more columns than rows: a ridge in row space, and an L1 penalty on working sets."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optimality import violations
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer

import jaxreg
from jaxreg import L1, L2, ElasticNet
from jaxreg.design import basis
from jaxreg.linalg.sparse_blocks import SparseBlock
from jaxreg.model.penalties import PenaltyWeights
from jaxreg.solvers import conjugate_gradients, newton, problem

LOSSES = {"logistic": jaxreg.Logistic(), "poisson": jaxreg.Poisson(), "huber": jaxreg.Huber(0.7)}


def target(name, linear, rng):
    if name == "logistic":
        return (linear > rng.logistic(size=len(linear))).astype(int)
    return (
        rng.poisson(np.exp(linear / 2)) if name == "poisson" else linear + rng.random(len(linear))
    )


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("lam", [1, 1e-6])
@pytest.mark.parametrize("name", [*LOSSES, "softmax", "quantile"])
def test_the_kernel_gives_the_answer_of_qr(rng, monkeypatch, name, lam, intercept):
    X = rng.standard_normal((30, 400)) + rng.uniform(-50, 50, 400) * intercept
    y = np.arange(30) % 3 if name == "softmax" else target(name, X[:, 0] - X[:, 0].mean(), rng)
    options = {
        "loss": (LOSSES | {"softmax": jaxreg.Softmax(), "quantile": jaxreg.Quantile(0.3)})[name],
        "penalty": L2(lam, factors=rng.uniform(0.5, 2, 400)),
        "weights": np.append(0, rng.uniform(1, 3, 29)),
        "intercept": intercept,
    }
    with monkeypatch.context() as patch:
        patch.setattr(basis, "_row_space_basis", None)
        found = jaxreg.fit(X, y, **options)
    monkeypatch.setattr(basis, "_KERNEL_CONDITION", 0)
    expected = jaxreg.fit(X, y, **options)
    assert_allclose(found.coef, expected.coef, rtol=0, atol=1e-12 * abs(expected.coef).max())
    assert_allclose(found.linear_predictor(X), expected.linear_predictor(X), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("penalty", [L1(), L1(positive=True), ElasticNet()])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.slow
def test_working_sets_reach_the_optimum(rng, monkeypatch, name, is_sparse, penalty):
    monkeypatch.setattr(problem, "_SMALL_CELLS", 0)
    monkeypatch.setattr(conjugate_gradients, "_QUICK_HESSIAN", 0)
    monkeypatch.setattr(conjugate_gradients, "_USUAL_PRODUCTS", 0)
    X = rng.poisson(0.03, (200, 1500)).astype(float)
    X[:, 5:8] = X[:, :3] * [1, 2, -1]  # as words that occur together are
    y = target(name, X[:, :20] @ rng.standard_normal(20), rng)
    given = sparse.csr_array(X) if is_sparse else X
    path = jaxreg.path(given, y, loss=LOSSES[name], penalty=penalty, lambdas=8)
    last = replace(penalty, lam=path.lambdas[-1])
    answers = [*zip(path.lambdas, path.coef, path.intercept, strict=True)]
    answers.append((last.lam, *jaxreg.fit(given, y, loss=LOSSES[name], penalty=last).params))
    for lam, w, b in answers:
        errors = violations(name, X, y, (w, b), replace(penalty, lam=lam), loss=LOSSES[name])
        assert errors.max() < 1e-10 * lam
    assert np.count_nonzero(path.coef[-1]) > 20


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("lam", [1e-4, 1e-12])
def test_repeated_rows_of_a_wide_ridge_count_as_one_of_twice_the_weight(rng, lam, intercept):
    X, y = rng.standard_normal((30, 400)), rng.poisson(3, 40) + 1.0
    options = {"loss": jaxreg.Poisson(), "penalty": L2(lam), "intercept": intercept}
    merged = np.append((y[:10] + y[30:]) / 2, y[10:30])
    expected = jaxreg.fit(X, merged, weights=1 + (np.arange(30) < 10), **options)
    assert_allclose(jaxreg.fit(np.r_[X, X[:10]], y, **options).coef, expected.coef, 0, 1e-14)


@pytest.mark.parametrize("penalty", [L1(2e-3), L2(2e-3, positive=True), L1(10.0)])
@pytest.mark.parametrize("classes", [3, 4])
def test_sparse_softmax_with_a_kink_never_makes_its_rows_dense(rng, monkeypatch, classes, penalty):
    X = sparse.csr_array(rng.random((1000, 3000)) * (rng.random((1000, 3000)) < 0.01))
    y = (X @ rng.standard_normal((3000, classes)) + rng.gumbel(size=(1000, classes))).argmax(axis=1)
    widths = [0]
    dense = SparseBlock.dense
    monkeypatch.setattr(
        SparseBlock, "dense", lambda block, at: widths.append(len(at)) or dense(block, at)
    )
    found = jaxreg.fit(X, y, loss=jaxreg.Softmax(), penalty=penalty)
    gradient = X.T @ (found.predict_proba(X) - np.eye(classes)[y]) / 1000
    l1, l2 = penalty.strengths(found.coef)
    weights = PenaltyWeights(l1, l2, penalty.positive)
    assert weights.violation(found.coef, gradient).max() < 1e-14
    assert max(widths) < 200


def test_rows_that_are_sorted_by_class_lose_no_digits(rng):
    """Each of the two levels has its own probability, so the answer is known."""
    n, lam = 300_000, 1e-3
    level = rng.integers(2, size=n)
    y = rng.random(n) < 0.3 + 0.3 * level
    order = np.argsort(y, kind="stable")
    X = sparse.csr_array((np.ones(n), (np.arange(n), level[order])), (n, 5000))
    found = jaxreg.fit(X, y[order], loss=jaxreg.Logistic(), penalty=L1(lam), intercept=False)
    for at in 0, 1:
        share = (y[level == at].sum() - n * lam * (2 * at - 1)) / (level == at).sum()
        assert found.coef[at] == pytest.approx(np.log(share / (1 - share)), abs=1e-14)


def test_a_faint_lasso_on_wide_text_needs_no_factored_hessian(rng, monkeypatch):
    """Nearly as many columns as rows are in use, so the candidates are dependent."""
    n, d = 700, 3000
    odds = 1 / np.arange(1, d + 1)
    cells = np.arange(n).repeat(40), rng.choice(d, 40 * n, p=odds / odds.sum())
    X = TfidfTransformer().fit_transform(sparse.csr_array((np.ones(40 * n), cells), (n, d)))
    y = X @ rng.standard_normal(d) + 0.3 * rng.standard_normal(n)
    penalty = L1(abs(X.T @ (y - y.mean())).max() / n / 100)
    monkeypatch.setattr(conjugate_gradients, "_LEAST_PRODUCTS", conjugate_gradients.MOST_PRODUCTS)
    monkeypatch.delattr(newton, "_give_up_products")
    found = jaxreg.fit(X, y, penalty=penalty)
    assert violations("squared", X.toarray(), y, found.params, penalty).max() < 1e-10 * penalty.lam
    assert np.count_nonzero(found.coef) > 0.8 * n


@pytest.mark.parametrize("limit", [0, basis._KERNEL_CONDITION])
@pytest.mark.parametrize("lam", [1e-3, 1e-6, 1e-9])
def test_a_faint_ridge_on_a_wide_quantile_gives_the_smallest_exact_fit(
    rng, monkeypatch, lam, limit
):
    monkeypatch.setattr(basis, "_KERNEL_CONDITION", limit)
    X, y = rng.standard_normal((30, 400)) + rng.uniform(-50, 50, 400), rng.standard_normal(30)
    w = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean(), rcond=1e-10)[0]
    fit = jaxreg.fit(X, y, loss=jaxreg.Quantile(0.3), penalty=L2(lam))
    assert_allclose(fit.coef, w, rtol=0, atol=1e-12 * abs(w).max())
