import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics as theirs

import jaxreg


@pytest.mark.parametrize("is_weighted", [False, True])
def test_metrics(rng, is_weighted):
    y, guess, chance = rng.standard_normal((3, 200))
    labels, chance = (
        np.where(y > 0, "b", "a"),
        np.round(1 / (1 + np.exp(-chance - y)), 1).clip(0.1, 0.9),
    )
    picked, weights = (
        np.where(chance > 0.5, "b", "a"),
        rng.integers(0, 3, 200) if is_weighted else None,
    )
    for ours, right, *arguments in [
        ("mse", theirs.mean_squared_error, y, guess),
        ("rmse", theirs.root_mean_squared_error, y, guess),
        ("mae", theirs.mean_absolute_error, y, guess),
        ("r_squared", theirs.r2_score, y, guess),
        ("accuracy", theirs.accuracy_score, labels, picked),
        ("confusion_matrix", theirs.confusion_matrix, labels, picked),
        ("log_loss", theirs.log_loss, labels, np.c_[1 - chance, chance]),
        ("roc_auc", theirs.roc_auc_score, labels, chance),
    ]:
        function = getattr(jaxreg.metrics, ours)
        assert_allclose(function(*arguments, weights), right(*arguments, sample_weight=weights))
        with pytest.raises(jaxreg.InputError, match="shape"):
            function(arguments[0], arguments[1][1:])


def test_metrics_refuse_scores_for_labels_and_match_names():
    with pytest.raises(jaxreg.InputError, match="not scores"):
        jaxreg.metrics.accuracy([0, 1, 1], [0.2, 0.9, 0.7])
    with pytest.raises(jaxreg.InputError, match="add up to 1"):
        jaxreg.metrics.log_loss([0, 1], [[0.9, 0.9], [0.9, 0.9]])
    table = pd.DataFrame({"a": [1, 2], "b": [5, 9]})
    assert jaxreg.metrics.mse(table, table[["b", "a"]]) == 0
