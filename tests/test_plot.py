import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from optimality import draw
from reference import problem

import jaxreg
from jaxreg import GradientDescent, plot
from jaxreg.api.surface import cost_surface


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_loss_curves(rng, ax):
    fit = jaxreg.fit(*problem(rng), solver=GradientDescent(0.1, 30))
    assert plot.loss_curve({"_a $b^": fit, 0.5: [3.0, 0.0]}, ax=ax) is ax
    assert_allclose(ax.lines[0].get_ydata(), fit.history)
    assert legend(ax) == ["_a $b^", "0.5"]
    with pytest.raises(ValueError, match="needs a history"):
        plot.loss_curve(jaxreg.fit(*problem(rng)))
    plt.close(plot.loss_curve(fit).figure)


def test_a_sweep(rng, ax):
    plot.sweep(jaxreg.sweep(*problem(rng), [0.01, 0.1, 90], steps=300), ax=ax)
    assert legend(ax) == ["0.01", "0.1 best", "90 diverges"]


@pytest.mark.parametrize("scale", [None, "zscore"])
@pytest.mark.parametrize("name", ["squared", "poisson"])
def test_contours_are_the_cost_along_the_path(rng, ax, scale, name, x64):
    X, y = draw(name, rng, d=1)
    settings = {
        "loss": jaxreg.Poisson() if name == "poisson" else jaxreg.Squared(),
        "penalty": jaxreg.L2(0.1),
    }
    fit = jaxreg.fit(
        X, y, scale=scale, solver=GradientDescent(0.05, 20, keep_path=True), **settings
    )
    surface, scaled = (
        cost_surface(fit, X, y, None, None, None),
        fit.scaling.apply(X) if scale else X,
    )
    corner = jaxreg.Params(surface.first[3], surface.second[50])
    assert_allclose(surface.cost[50, 3], jaxreg.cost(corner, scaled, y, **settings))
    assert_allclose(
        jaxreg.cost(jaxreg.Params(*surface.path[7]), scaled, y, **settings), fit.history[7]
    )
    assert_allclose(plot.contours(fit, X, y, ax=ax).lines[0].get_xydata(), surface.path)
    with pytest.raises(ValueError, match="two of the names"):
        plot.contours(fit, X, y, ["x0", "x9"])


def test_a_fitted_curve_with_its_interval(rng, ax):
    x, y = problem(rng, d=1)
    x, y = pd.Series(x[:, 0], name="cost in $ per $"), pd.Series(y, name=r"$\oops$")
    fit = jaxreg.fit(x, y, features=jaxreg.Polynomial(2))
    grid, curve = plot.fitted_curve(fit, x, y, level=0.9, ax=ax).lines[1].get_data()
    assert_allclose(curve, fit.predict(grid))
    assert (legend(ax)[-1], ax.get_ylabel()) == ("90% prediction interval", y.name)
    assert_allclose(
        ax.collections[0].get_paths()[0].vertices[:, 1].max(),
        fit.interval(grid, level=0.9).upper.max(),
    )


def test_a_fitted_probability_and_a_fit_with_no_interval(rng, ax):
    X, y = draw("logistic", rng, d=1)
    labels = np.where(y, "yes", "no")
    fit = jaxreg.fit(X, labels, loss=jaxreg.Logistic(), penalty=jaxreg.L2(0.1))
    grid, curve = plot.fitted_curve(fit, X, labels, ax=ax).lines[1].get_data()
    assert_allclose(curve, fit.predict_proba(grid)[:, 1])
    assert legend(ax) == ["data", "fit"]


def test_residuals_and_qq(rng, ax):
    X, y = problem(rng, 50_000)
    y[777] = 99
    fit = jaxreg.fit(X, y)
    shown = plot.residuals(fit, X, y, ax=ax).lines[-1].get_ydata()
    assert shown.max() == fit.residuals(X, y).max()  # thinning keeps the outliers
    normal, ordered = plot.qq(fit, X, y, ax=ax).lines[-1].get_data()
    assert_allclose(np.median(ordered / normal), 0.5, rtol=0.05)


def test_a_coefficient_path(rng, ax):
    X, y = problem(rng, d=14)
    path = jaxreg.path(X, y, lambdas=[0, 0.1, 1.0])
    plot.coefficient_path(path, ax=ax)
    assert len(ax.lines) == 14
    assert legend(ax)[0] == path.names[abs(path.coef).max(axis=0).argmax()]


@pytest.mark.parametrize("against", ["lambda", "features"])
def test_validation_curves(rng, ax, against):
    maps = [jaxreg.Polynomial(degree) for degree in (2, 0, 1)]
    tuned = jaxreg.tune(*problem(rng), features=maps, lambdas=5)
    training, held_out = plot.validation_curve(tuned, against, ax=ax).lines[:2]
    assert held_out.get_ydata().min() == tuned.best_trial.mean.min()
    assert len(training.get_xdata()) == (5 if against == "lambda" else 3)
