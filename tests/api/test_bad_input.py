import numpy as np
import pytest
import scipy.sparse

import jaxreg
from jaxreg import L2, GradientDescent

X = np.arange(24.0).reshape(8, 3) ** [1, 2, 3]
Y = np.arange(8.0)


def spoilt(array, index, value, dtype=float):
    array = array.astype(dtype)
    array[index] = value
    return array


@pytest.mark.parametrize("solver", [None, GradientDescent(0.1, steps=1)])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoilt(X, (5, 2), np.nan)}, "X holds NaN at row 5, column 2"),
        ({"X": spoilt(X, (0, 1), -np.inf)}, "X holds infinity at row 0, column 1"),
        ({"X": spoilt(X.T, (2, 6), np.nan), "y": Y[:3]}, "X holds NaN at row 2, column 6"),
        ({"X": spoilt(X, (5, 2), None, object)}, "X holds NaN at row 5, column 2"),
        ({"X": spoilt(X, (5, 0), np.inf), "weights": Y}, "X holds infinity at row 5, column 0"),
        ({"y": spoilt(Y, 3, np.nan)}, "y holds NaN at row 3;"),
        ({"offset": spoilt(Y, 4, np.inf)}, "offset holds infinity at row 4"),
        ({"weights": spoilt(Y, 2, np.nan)}, "weights holds NaN at row 2"),
        ({"weights": spoilt(Y, 2, -1)}, "weights holds -1 at row 2.*negative"),
        ({"weights": 0 * Y}, "weights are all zero"),
        ({"weights": 1e90 * Y}, "rescale"),
        ({"weights": Y[1:]}, "X has 8 rows but weights has 7"),
        ({"weights": X}, "weights has 3 columns"),
        ({"y": Y[1:]}, "X has 8 rows but y has 7"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"X": [], "y": []}, "no rows"),
        ({"X": [[1, 2], [3, "four"]], "y": [1, 2]}, r"X holds text \('four'\) at row 1, column 1"),
        ({"y": Y.astype(str)}, r"y holds text \('0.0'\) at row 0"),
        ({"X": [[1, 2], [3]], "y": [1, 2]}, "X has rows of unequal lengths"),
        ({"X": X * 1j}, "real numbers"),
        ({"y": Y.astype("datetime64[D]")}, "real numbers"),
        ({"X": X[:, :, None]}, "one or two dimensions"),
        ({"y": None}, "y must be an array"),
        ({"X": np.ma.masked_equal(X, 3)}, "masked value at row 1, column 0"),
        ({"y": scipy.sparse.csr_array(X)}, "sparse"),
        ({"X": X * [1, 1e200, 1]}, "row 0, column 1; the limit is 1e"),
        ({"X": X * [1, 1, 1e-200]}, "all of 'x2' is smaller than"),
        ({"X": X[:, :0], "intercept": False}, "nothing to fit"),
        ({"X": np.broadcast_to(1.0, (30_000,) * 2), "y": np.ones(30_000)}, "25,000 at most"),
        ({"penalty": L2(-0.1)}, "lam.*negative"),
        ({"penalty": L2(np.nan)}, "lam.*finite"),
        ({"penalty": L2([1, 2])}, "one number or one for each of the 3 terms"),
        ({"penalty": 0.1}, "penalty must be"),
        ({"loss": "squared"}, "loss must be"),
        ({"intercept": "no"}, "intercept must be"),
        ({"solver": "sgd"}, "solver must be"),
    ],
)
def test_fit_names_the_cause(change, message, solver):
    with pytest.raises(jaxreg.InputError, match=message):
        jaxreg.fit(**{"X": X, "y": Y, "solver": solver} | change)


def test_the_first_bad_cell_of_a_large_input_is_named():
    large = np.ones((600_000, 5))
    large[[432_101, 599_999], [3, 0]] = np.nan
    with pytest.raises(ValueError, match="row 432101, column 3"):
        jaxreg.fit(large, large[:, 1])


def test_predict_and_score_check_their_input():
    fit = jaxreg.fit(X, Y)
    with pytest.raises(ValueError, match="X has 2 column"):
        fit.predict(X[:, :2])
    with pytest.raises(ValueError, match="X holds NaN at row 1, column 2"):
        fit.predict(spoilt(X, (1, 2), np.nan))
    with pytest.raises(ValueError, match="y holds NaN at row 1"):
        fit.score(X, spoilt(Y, 1, np.nan))
    with pytest.raises(ValueError, match="y has 3 columns"):
        fit.score(X, X)
    with pytest.raises(ValueError, match="fitted with an offset"):
        jaxreg.fit(X, Y, offset=Y).predict(X)
