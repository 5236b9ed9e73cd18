"""The design matrix A = [1, X − shift]: the only view of the rows that a solver has."""

import math
from collections.abc import Callable
from typing import Self, TypeVar

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import LARGEST_VALUE
from jaxreg.data.dataset import Chunk, Dataset, Products
from jaxreg.data.sources import Merge
from jaxreg.design.shift import find_shift
from jaxreg.design.statistics import ColumnMoments, CrossProducts, SufficientStatistics
from jaxreg.errors import InputError
from jaxreg.linalg.blocks import Block, DenseBlock, InterceptBlock
from jaxreg.linalg.extended import TwoFloat, exact_sum
from jaxreg.linalg.factors import column_noise, gram_matrix, qr_factor, quick_order, sum_squares
from jaxreg.model.losses import Loss
from jaxreg.model.scaling import Scaling

Result = TypeVar("Result")
Rows = TypeVar("Rows", ndarray, TwoFloat)

LARGEST_FACTOR = 25_000  # the smaller of X's two sizes; its square in float64 is 5 GB
MOST_UNPENALISED = 100  # columns, in a sparse problem that is solved without its Gram matrix
RESOLVED_RSS = 1e-5  # of its terms' size; a smaller sum of squares must come from the rows

_TO_STAY_SPARSE = (
    ", unless a penalty on the columns lets X stay sparse. "
    f"It may leave out {MOST_UNPENALISED} columns at most, "
    "and needs a smooth loss, and folds such as cv=5 in place of leave-one-out"
)
_LONG_SUMS = 64  # sparse blocks add up a hundred thousand rows in turn, and so round more
_FEW_TARGETS = 16  # up to here, the unused products of one target with another cost little


class Design:
    """A dataset's terms as a linear operator, with an intercept, a shift and a scale.

    The shift moves each column close to its mean, so that a large mean costs no digits. y is
    shifted too, and Z stands for A with those targets beside it. Solvers find θ with A @ θ close
    to the targets, and `coefficients` turns θ into the user's w and b. The scale changes no
    column; it sets the units of the penalty and of "smallest". With no intercept there is
    neither a column of ones nor a shift.
    """

    def __init__(self, dataset: Dataset, has_intercept: bool) -> None:
        self.dataset = dataset
        self.has_intercept = has_intercept
        self.scaling: Scaling | None = None
        self.first_term = int(has_intercept)  # the column where X starts; for this package alone
        n_terms = dataset.schema.n_terms
        self.n_params = self.first_term + n_terms
        self.n_targets = dataset.n_targets
        if self.n_params == 0:
            raise InputError("X has no columns and intercept=False, which leaves nothing to fit")
        if not dataset.stored_per_row:  # sparse columns may never need a factor
            self.require_room()
        if has_intercept:
            self.shift = self._find_shift()
        else:
            self.shift = np.zeros(self.n_params + self.n_targets)
        self._statistics: SufficientStatistics | None = None
        self.exact_products: TwoFloat | None = None  # ZᵀWZ, if `exact_gram.py` has measured it
        self._moments: ColumnMoments | None = None
        self._factored: SufficientStatistics | None = None
        self._with_intercept: Self | None = None

    @property
    def is_wide(self) -> bool:
        """Whether there are fewer rows than parameters, so that all are best read at once."""
        return self.dataset.n_obs < self.n_params and self.dataset.is_in_memory

    @property
    def scale(self) -> ndarray | None:
        return None if self.scaling is None else self.scaling.unit

    @property
    def gram_pass(self) -> Products:
        return Products(self.n_params * (self.n_params + self.n_targets), self.n_targets)

    @property
    def gram_rounding(self) -> float:
        """How many times eps an entry of the Gram matrix is off by, relative to its columns."""
        return _LONG_SUMS if self.dataset.stored_per_row and self.exact_products is None else 1

    @property
    def has_statistics(self) -> bool:
        return self._statistics is not None

    # Other designs

    def on(self, dataset: Dataset, statistics: SufficientStatistics | None = None) -> Self:
        """Return the design of other rows, with the same terms and the same shift."""
        other = self._copy()
        other.dataset = dataset
        other._statistics = statistics
        other._moments = other._factored = other._with_intercept = other.exact_products = None
        return other

    def with_shift(self, shift: ndarray) -> Self:
        other = self.on(self.dataset)
        other.shift = shift
        return other

    def with_scaling(self, scaling: Scaling | None) -> Self:
        other = self._copy()
        other.scaling = scaling
        return other

    def with_intercept(self) -> Self:
        """Return the design of the same rows with an intercept, whether or not this has one."""
        if self.has_intercept:
            return self
        if self._with_intercept is None:
            self._with_intercept = type(self)(self.dataset, True)
        return self._with_intercept

    def for_iterating(self, loss: Loss) -> Self:
        """Return the design under a shift that suits a loss which takes many passes.

        Columns near zero are left alone, so that a pass need not copy them. y is moved only if
        the loss depends on the residual, and then by a median, which no outlier drags away.
        """
        if not self.has_intercept:
            return self
        p = self.n_params
        shift = self.shift.copy()
        with np.errstate(invalid="ignore", over="ignore"):
            shift[:p][shift[:p] ** 2 < 9 * self._rough_variances()] = 0
            shift[p:] = self.dataset.target_median() if loss.follows_residual else 0
        return self.with_shift(shift)

    def rereading(self, reason: str) -> Self:
        """Return a design whose passes read the rows themselves. Only a stream's may not."""
        return self

    def is_accurate(self, theta: ndarray, inverse_factor: ndarray, rss: ndarray) -> bool:
        """Whether a least-squares θ is as accurate as the rows themselves would make it."""
        return True

    # Parameters

    def intercept_part(self, values: Rows) -> Rows:
        """Given an entry or a row for each parameter, return a view of the intercept's, if any."""
        return values[: self.first_term]

    def term_part(self, values: Rows) -> Rows:
        """Given an entry or a row for each parameter, return a view of those of the terms."""
        return values[self.first_term : self.n_params]

    def join(self, intercept: ndarray, terms: ndarray) -> ndarray:
        """Return a row for each parameter, from the intercept's row and those of the terms."""
        return np.vstack([intercept, terms]) if self.has_intercept else terms

    def coefficients(self, theta: ndarray | TwoFloat) -> tuple[ndarray, ndarray]:
        """Return w (d, k) and b (k,) for the unshifted data, or those of each of a stack of θ."""
        first = self.first_term
        x_shift, y_shift = self.shift[: self.n_params], self.shift[self.n_params :]
        if isinstance(theta, ndarray):
            b = y_shift - x_shift @ theta
            return theta[..., first:, :], b + theta[..., 0, :] if first else b
        moved = theta * -x_shift[:, None]
        parts = np.vstack([moved.hi, moved.lo, theta.hi[:first], theta.lo[:first], y_shift])
        return theta.hi[first:], np.array([math.fsum(column) for column in parts.T.tolist()])

    def parameters(self, w: ndarray, b: ndarray) -> ndarray:
        """Return the θ whose `coefficients` are w and b."""
        return self.join(b + self.term_part(self.shift) @ w - self.shift[self.n_params :], w)

    def noise(self, column_norms: ndarray) -> ndarray:
        """Return how much rounding may have moved each column of A, given its weighted norm.

        The rank rule takes a direction as null if the columns move no further along it than this.
        """
        schema, first = self.dataset.schema, self.first_term
        root_weight = math.sqrt(self.dataset.total_weight)
        rounding = np.hypot(column_norms, self.shift[: self.n_params] * root_weight)
        rounding[:first] = 0
        rounding[first:] *= schema.rounding
        if schema.features is not None:
            rounding[first:] += schema.absolute_rounding * root_weight
        return column_noise(rounding, column_norms, min(self.n_params, self.dataset.n_obs))

    # The rows of one chunk

    def term_block(self, chunk: Chunk) -> Block:
        """Return the chunk's rows of A without the column of ones."""
        if self.dataset.schema.features is None:
            return chunk.X.shifted(self.shift[self.first_term : self.n_params])
        return DenseBlock(self.dense(chunk)[:, self.first_term : self.n_params])

    def block(self, chunk: Chunk) -> Block:
        """Return the chunk's rows of A."""
        return self.beside_ones(self.term_block(chunk))

    def beside_ones(self, terms: Block) -> Block:
        return InterceptBlock(terms) if self.has_intercept else terms

    def targets(self, chunk: Chunk) -> ndarray:
        """Return the chunk's y less its shift and the offset."""
        targets = np.subtract(chunk.y, self.shift[self.n_params :], dtype=np.float64)
        if chunk.offset is not None:
            targets -= chunk.offset
        return targets

    def dense(self, chunk: Chunk) -> ndarray:
        """Return the chunk's unweighted rows of Z as a new array, with the offset taken off y."""
        if self.dataset.schema.needs_remainder:
            return self.exact(chunk).hi
        Z = self._assemble(chunk, self.shift)
        if chunk.offset is not None:
            Z[:, self.n_params :] -= chunk.offset
        return Z

    def exact(self, chunk: Chunk) -> TwoFloat:
        """Return `dense` in extended precision, with nothing lost to rounding."""
        plain = self._assemble(chunk, 0 * self.shift)
        Z = exact_sum(plain, -self.shift)
        terms = slice(self.first_term, self.n_params)
        remainder = self.dataset.schema.remainder(chunk.X.dense(), plain[:, terms])
        if remainder is not None:
            Z[:, terms] += remainder
        if chunk.offset is not None:
            Z[:, self.n_params :] -= chunk.offset.astype(np.float64)
        return Z

    def cross_products(self, chunk: Chunk) -> CrossProducts:
        """Return the chunk's part of the Gram matrix, and of the products with the targets."""
        p = self.n_params
        is_weighted = chunk.weights is not None
        has_features = self.dataset.schema.features is not None
        if has_features or chunk.X.prefers_dense(self.term_part(self.shift), is_weighted):
            Z = weigh_rows(self.dense(chunk), chunk.weights)
            if self.n_targets <= _FEW_TARGETS:
                full = gram_matrix(Z)
                return CrossProducts(full[:p, :p], full[:p, p:], full.diagonal()[p:])
            A, targets = Z[:, :p], Z[:, p:]
            return CrossProducts(A.T @ A, A.T @ targets, sum_squares(targets))

        block = self.block(chunk)
        targets = self.targets(chunk)
        weights = None if chunk.weights is None else chunk.weights[:, None]
        weighted = targets if weights is None else weights * targets
        squares = np.vecdot(weighted.T, targets.T)
        return CrossProducts(block.gram(weights), block.rmatvec(weighted), squares)

    # Passes

    def statistics(self) -> SufficientStatistics:
        """Return the sufficient statistics, from one pass that also checks the values.

        They are held as a Gram matrix or, for a wide design, as the rows themselves.
        """
        if self._statistics is None:
            self._statistics = self._find_statistics()
        return self._statistics

    def adopt_exact_products(self, products: TwoFloat, rounded: SufficientStatistics) -> None:
        self.check_values(rounded.squares)
        self.exact_products = products
        self._statistics = rounded

    def moments(self) -> ColumnMoments:
        """Return the columns' sums and squares, from the statistics if those have been made."""
        if self._statistics is not None:
            return ColumnMoments.of(self._statistics)
        if self._moments is None:
            self._moments = self.measure_moments()
            self.check_values(self._moments.squares)
        return self._moments

    def measure_moments(
        self, with_extremes: bool = False, among: ndarray | None = None
    ) -> ColumnMoments:
        """Make a pass over rows in memory, or over those of them with the numbers `among`."""
        is_sparse = bool(self.dataset.stored_per_row)

        def visit(chunk: Chunk) -> ColumnMoments:
            weights = chunk.weights_or_ones()[:, None]
            if is_sparse:
                parts = [self.block(chunk), DenseBlock(self.targets(chunk))]
            else:
                parts = [DenseBlock(self.dense(chunk))]
            sums = np.concatenate([each.rmatvec(weights)[:, 0] for each in parts])
            squares = np.concatenate([each.squares(weights)[:, 0] for each in parts])
            extremes = np.hstack([each.extremes() for each in parts]) if with_extremes else None
            return ColumnMoments(sums * self.has_intercept, squares, extremes)

        products = Products(len(self.shift), self.n_targets) if is_sparse else None
        with np.errstate(invalid="ignore", over="ignore"):
            return self.dataset.in_memory().reduce(visit, ColumnMoments.merge, products, among)

    def factored_statistics(self) -> SufficientStatistics:
        """Return the sufficient statistics as a factor. That takes a slower pass, by QR."""
        if self._factored is None and self.is_wide:
            self._factored = self.statistics()
        elif self._factored is None:
            self._factored = self.wrap(factor=self.triangular_factor(len(self.shift)))
        return self._factored

    def row_statistics(self) -> SufficientStatistics:
        """Return the sufficient statistics whose factor is all the weighted rows, checked."""
        self.require_room()
        chunk = self.dataset.in_memory().whole()
        with np.errstate(invalid="ignore", over="ignore"):
            statistics = self.wrap(factor=weigh_rows(self.dense(chunk), chunk.weights))
        self.check_values(statistics.squares)
        return statistics

    def triangular_factor(self, width: int) -> ndarray:
        """Return R of the QR factorisation of the first `width` weighted columns of Z."""
        return self.reduce_dense(
            lambda Z, weights: qr_factor(weigh_rows(Z, weights)[:, :width]),
            lambda upper, lower: qr_factor(np.vstack([upper, lower])),
        )

    def rss(self, theta: ndarray, resolved: float = RESOLVED_RSS) -> ndarray:
        """Return each target's residual sum of squares, by a pass only if the statistics cancel."""

        def visit(A: Block, targets: ndarray, weights: ndarray | None) -> ndarray:
            return sum_squares(weigh_rows(targets - A.matvec(theta), weights))

        if self._statistics is not None and self.is_wide:
            A, targets = np.hsplit(self._statistics.R, [self.n_params])
            return visit(DenseBlock(A), targets, None)
        if self._statistics is not None:
            rss, size = self._statistics.rss(theta)
            if (rss > resolved * self.gram_rounding * size).all():
                return rss
        return self.reduce_blocks(visit, np.add, Products(theta.size, self.n_targets))

    def reduce_dense(
        self, function: Callable[[ndarray, ndarray | None], Result], merge: Merge
    ) -> Result:
        """Make a pass of function(Z, weights). It may depend on the rows only through ZᵀWZ."""
        return self.dataset.reduce(lambda chunk: function(self.dense(chunk), chunk.weights), merge)

    def reduce_blocks(
        self,
        function: Callable[[Block, ndarray, ndarray | None], Result],
        merge: Merge,
        products: Products,
    ) -> Result:
        """Make the same pass with function(block of A, targets, weights)."""
        return self.dataset.reduce(
            lambda c: function(self.block(c), self.targets(c), c.weights), merge, products
        )

    def reduce_exact(
        self, function: Callable[[TwoFloat, ndarray | None], Result], merge: Merge
    ) -> Result:
        """Make the same pass with Z in extended precision."""
        return self.dataset.reduce(lambda chunk: function(self.exact(chunk), chunk.weights), merge)

    def wrap(
        self, products: CrossProducts | None = None, factor: ndarray | None = None
    ) -> SufficientStatistics:
        """Return the statistics that consist of this Gram matrix or this factor of the design."""
        totals = self.dataset.n_obs, self.dataset.total_weight
        return SufficientStatistics(
            self.shift, self.n_params, self.has_intercept, *totals, products, factor
        )

    def check_values(self, squares: ndarray) -> None:
        """Refuse NaN, infinity and extreme sizes, given each column's sum of squares in Z.

        A pass has computed those anyway, so good data is never read just to be checked.
        """
        sizes = np.hypot(np.sqrt(squares / self.dataset.total_weight), self.shift)
        if not sizes[sizes.argmax()] <= LARGEST_VALUE:  # quicker than `max`, and finds NaN too
            self.dataset.in_memory().refuse_bad_values()
        if sizes[sizes.argmin()] >= 1 / LARGEST_VALUE:
            return

        def visit(chunk: Chunk) -> ndarray:
            # Squares underflow, so take a sum whose terms are most unlikely to cancel.
            probe = 2 + np.cos(np.arange(len(chunk.y)))[:, None]
            return np.append(self.block(chunk).rmatvec(probe) != 0, self.targets(chunk).any(axis=0))

        is_used = self.dataset.reduce(visit, np.maximum, Products(len(sizes)))
        is_used &= sizes < 1 / LARGEST_VALUE
        if is_used.any():
            names = [*self.dataset.schema.names, *["y"] * self.n_targets]
            name = names[int(is_used.argmax()) - self.first_term]
            raise InputError(f"all of {name!r} is smaller than {1 / LARGEST_VALUE:g}; rescale it")

    def require_room(self) -> None:
        """Refuse a design whose Gram matrix, or if it is wide whose rows, would be too large."""
        n_obs, n_terms = self.dataset.n_obs, self.n_params - self.first_term
        remedy = _TO_STAY_SPARSE if self.dataset.stored_per_row else ""
        if min(n_obs, n_terms) > LARGEST_FACTOR:
            raise InputError(
                f"there are {n_obs:,} rows and {n_terms:,} terms; one of the two must number "
                f"{LARGEST_FACTOR:,} at most{remedy}"
            )
        if n_terms > LARGEST_FACTOR and not self.dataset.is_in_memory:
            raise InputError(
                f"there are {n_terms:,} terms, and the limit here is {LARGEST_FACTOR:,}"
            )
        if self.is_wide:
            self.dataset.in_memory().require_room_for_all(remedy)

    def _find_statistics(self) -> SufficientStatistics:
        if self.is_wide:
            return self.row_statistics()
        if self.has_intercept:
            return self._gram_statistics()
        # The summary asks whether the columns span a constant, and then needs no further pass.
        other = self.with_intercept()
        statistics = other._gram_statistics() if other.is_wide else other.statistics()
        return statistics.without_intercept()

    def _gram_statistics(self) -> SufficientStatistics:
        if self.dataset.stored_per_row:
            self.require_room()
        with np.errstate(invalid="ignore", over="ignore"):
            products = self.dataset.reduce(self.cross_products, CrossProducts.merge, self.gram_pass)
        statistics = self.wrap(products)
        self.check_values(statistics.squares)
        return statistics

    def _copy(self) -> Self:
        other = object.__new__(type(self))  # `copy.copy` would be a fortieth of a tiny fit
        other.__dict__ = self.__dict__.copy()
        return other

    def _assemble(self, chunk: Chunk, shift: ndarray) -> ndarray:
        X = self.dataset.schema.expand(chunk.X.dense(), chunk.numbers)
        first, p = self.first_term, self.n_params
        order = quick_order(X)
        Z = np.empty((len(X), len(shift)), order=order)
        Z[:, :first] = 1
        np.subtract(X, shift[first:p], out=Z[:, first:p], order=order)
        np.subtract(chunk.y, shift[p:], out=Z[:, p:], order=order)
        return Z

    def _find_shift(self) -> ndarray:
        return find_shift(self.dataset.in_memory())

    def _rough_variances(self) -> ndarray:
        block = self.block(self.dataset.in_memory().sample(64))
        shares = np.full((block.shape[0], 1), 1 / block.shape[0])
        return (block.squares(shares) - block.rmatvec(shares) ** 2)[:, 0]


def weigh_rows(Z: ndarray, weights: ndarray | None) -> ndarray:
    """Multiply each row by the root of its weight, in place."""
    if weights is not None:
        Z *= np.sqrt(weights)[:, None]
    return Z
