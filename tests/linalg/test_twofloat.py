from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxreg.linalg.extended import SlicedMatrix, exact_sum

seeds = st.integers(0, 2**32).map(np.random.default_rng)


def random_pairs(rng, shape, units):
    return exact_sum(rng.standard_normal(shape) * units, rng.standard_normal(shape) * units * 1e-16)


def rational(value):
    exact = np.vectorize(Fraction, otypes=[object])
    return exact(value.hi) + exact(value.lo)


@given(seeds)
def test_sums_and_products_have_thirty_digits(rng):
    a, b = (random_pairs(rng, 20, 10 ** rng.uniform(-50, 50)) for _ in range(2))
    A, B = rational(a), rational(b)
    assert (abs(rational(a * b) - A * B) < 1e-30 * abs(A * B)).all()
    assert (abs(rational(a - b) - (A - B)) < 1e-30 * (abs(A) + abs(B))).all()


@given(seeds, st.sampled_from([0, 20, 45]))
def test_sliced_products_have_the_bits_asked_for(rng, bits):
    units = 10 ** rng.uniform(-20, 20, 5)
    matrix = random_pairs(rng, (30, 5), units)
    right, left = random_pairs(rng, (5, 2), 1 / units[:, None]), random_pairs(rng, (30, 2), 1.0)
    sliced, bound = SlicedMatrix(matrix, bits), 200 * 2.0 ** (-53 - bits)
    assert abs(rational(sliced.matvec(right)) - rational(matrix) @ rational(right)).max() < bound
    error = rational(sliced.rmatvec(left)) - rational(matrix).T @ rational(left)
    assert abs(error / units[:, None]).max() < bound
