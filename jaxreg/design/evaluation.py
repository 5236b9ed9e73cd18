"""The pass of an iterative solver: the mean loss at θ, its gradient and its Hessian."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy import ndarray

from jaxreg.data.arrays import EPS
from jaxreg.data.dataset import LARGEST_EXPANSION, ArrayDataset, Chunk, Dataset, Products
from jaxreg.data.schema import Schema
from jaxreg.data.sources import Merge
from jaxreg.design.basis import Basis, RowMix
from jaxreg.design.chunk_hessians import (
    HessianRequest,
    chunk_hessian,
    chunk_softmax_hessian,
    compressed,
    damp,
    difference_if_definite,
    weigh,
)
from jaxreg.design.hessian_operator import GramSpectrum, HessianOperator, HessianPiece
from jaxreg.linalg.blocks import Block, DenseBlock, InterceptBlock
from jaxreg.linalg.factors import gram_root, quick_order, sum_squares
from jaxreg.linalg.sparse_blocks import accurate_rmatvec
from jaxreg.model.losses import Loss
from jaxreg.model.penalties import PenaltyWeights

Result = TypeVar("Result")

IMPOSSIBLE = -1e30  # as an offset under softmax, this rules a class out for a row

_HELD_CELLS = 2**20  # up to this size, the rows are prepared once and not for every pass


class Evaluation(NamedTuple):
    """The mean loss near θ. A row's score is the derivative of its loss in its prediction."""

    theta: ndarray
    value: float | None  # None after a pass for the gradient alone
    value_rounding: float
    gradient: ndarray
    score_size: float  # the root mean square of the rows' scores
    mean_curvature: float
    prediction_size: float  # the root mean square of the predictions
    hessian: ndarray | HessianOperator | None = None  # in the form that was requested
    flat_entries: ndarray = np.empty(0, int)  # those in which that has next to no curvature
    pearson: float = math.nan  # the mean squared Pearson residual, beside a canonical Hessian

    def moved(self, theta: ndarray, gradient: ndarray) -> "Evaluation":
        """Return the evaluation at a θ close by, where only the gradient has been found."""
        return self._replace(
            theta=theta, gradient=gradient, value=None, hessian=None, pearson=math.nan
        )

    @property
    def is_finite(self) -> bool:
        sizes = (self.value or 0) + self.score_size + self.mean_curvature + self.prediction_size
        return math.isfinite(sizes) and bool(np.isfinite(self.gradient).all())


class LossSums(NamedTuple):
    """What a pass finds in each chunk."""

    scalars: ndarray  # weighted sums of loss, loss², score², curvature, prediction² and χ²
    gradient: ndarray
    hessian: Any  # if requested: the matrix or its two parts, rows with that Gram matrix, or pieces


@dataclass(eq=False)
class TargetDesign:
    """The design for one target, in a solver's basis. The prediction is A @ θ + offset.

    θ stands for the basis's coordinates φ, here and in the solvers that take this design.
    Under softmax the target is all the classes, and θ is (columns, classes) flattened by rows.
    """

    dataset: Dataset
    has_intercept: bool
    n_classes: int  # 1 unless the loss is softmax
    column_rms: ndarray  # for each entry of θ, the root mean square of its column
    noise: ndarray  # the rounding in that column, in the same units
    # Turns a chunk into float64 terms and this target. None if the dataset holds those already.
    read: Callable[[Chunk], Chunk] | None = None
    targets: slice | None = None  # which of the dataset's are this one's; None for all
    gram: ndarray | None = None  # the mean cross-products of the columns, if they are at hand
    multiplies_only: bool = False  # whether its passes leave X on a device, or sparse
    is_orthonormal: bool = False  # whether the columns are, so that only the curvature couples them
    rounding: float = EPS  # of A's entries, relative to their size; a change of basis adds to it
    pinned: ndarray | None = None  # a mask of the entries of θ that are redundant, and stay put

    def __post_init__(self) -> None:
        self._spectrum: GramSpectrum | None = None
        self._float32_blocks: dict[int, Block] = {}

    @staticmethod
    def of(basis: Basis, loss: Loss, targets: slice) -> "TargetDesign":
        design = basis.design
        dataset, p = design.dataset, design.n_params
        root_weight = math.sqrt(dataset.total_weight)
        lengths = np.sqrt(design.moments().squares[:p])
        column_rms = lengths / root_weight
        if basis.matrix is None:
            noise = design.noise(lengths) / root_weight
            has_gram = design.has_statistics and not design.is_wide
            gram = design.statistics().gram / dataset.total_weight if has_gram else None
            rounding = EPS
        else:
            rounding = EPS
            if isinstance(basis.matrix, ndarray):
                rounding *= (column_rms @ abs(basis.matrix)).max(initial=1)
            column_rms = np.ones(len(basis.penalty.l2))
            noise = 0 * column_rms
            gram = None
        k = targets.stop - targets.start
        if (
            loss.is_likelihood
            and dataset.is_in_memory
            and dataset.n_targets == 1
            and basis.matrix is None
        ):
            dataset = dataset.in_memory().for_many_passes()
        found = TargetDesign(
            dataset,
            design.has_intercept,
            n_classes=k,
            column_rms=np.repeat(column_rms, k),
            noise=np.repeat(noise, k),
            read=partial(_read, basis, loss.follows_residual, targets),
            targets=targets,
            gram=gram,
            multiplies_only=basis.matrix is None,
            is_orthonormal=isinstance(basis.matrix, RowMix),
            rounding=rounding,
            pinned=_pinned_entries(basis, k),
        )
        is_small = dataset.is_in_memory and dataset.n_obs * p <= _HELD_CELLS
        if not found.is_sparse and (design.is_wide or is_small):
            return found._with_dense_copy(dataset.in_memory().whole())
        return found

    def sample(self, size: int) -> "TargetDesign":
        """Return the design of about `size` rows from all over the dataset."""
        dataset = self.dataset.in_memory()
        if self.is_sparse:
            rows = dataset.subset(np.asarray(dataset.sample_numbers(size)))
            return replace(self, dataset=rows, gram=None)
        return replace(self._with_dense_copy(dataset.sample(size)), gram=None)

    def with_columns(self, columns: ndarray) -> "TargetDesign":
        """Return the design of these columns, which include any intercept. They are copied once.

        They are given as entries of θ, and so under softmax once for each class.
        """
        terms = columns[:: self.n_classes] // self.n_classes
        terms = terms[1:] - 1 if self.has_intercept else terms
        copies: dict[tuple[int, int], Chunk] = {}

        def read(chunk: Chunk) -> Chunk:
            size = len(chunk.y)
            key = int(chunk.numbers[0]) if size else 0, size
            if key not in copies:
                whole = self.read(chunk) if self.read else chunk
                copies[key] = whole._replace(X=whole.X.with_columns(terms))
            return copies[key]

        pinned = None if self.pinned is None else self.pinned[columns]
        sizes = {"column_rms": self.column_rms[columns], "noise": self.noise[columns]}
        return replace(self, **sizes, read=read, pinned=pinned, gram=None)  # type: ignore[arg-type]

    @property
    def has_dense_rows(self) -> bool:
        """Whether there is room to read all the rows at once, as the interior-point method may."""
        cells = self.dataset.n_obs * len(self.column_rms)
        is_too_large = self.is_sparse and self.gram is None and cells > LARGEST_EXPANSION
        return self.dataset.is_in_memory and not is_too_large

    @property
    def is_sparse(self) -> bool:
        return self.multiplies_only and bool(self.dataset.stored_per_row)

    def prepare(self, chunk: Chunk) -> Chunk:
        """Return the chunk with this target alone, and with rows of A in place of those of X."""
        return self.beside_ones(self.read(chunk) if self.read else chunk)

    def beside_ones(self, chunk: Chunk) -> Chunk:
        """Return a chunk that `read` has made, with the column of ones if there is an intercept."""
        numbers, X, y, weights, offset = chunk
        return Chunk(numbers, InterceptBlock(X) if self.has_intercept else X, y, weights, offset)

    def whole(self) -> Chunk:
        return self.prepare(self.dataset.in_memory().whole())

    def reduce(self, function: Callable[[Chunk], Result], merge: Merge) -> Result:
        """Make a pass of `function` over the prepared chunks."""
        return self.dataset.reduce(
            lambda chunk: function(self.prepare(chunk)), merge, self._products()
        )

    def predict(self, chunk: Chunk, theta: ndarray) -> ndarray:
        """Return a prepared chunk's predictions, (rows, classes)."""
        predictions = chunk.X.matvec(theta.reshape(-1, self.n_classes))
        if chunk.offset is not None:
            predictions += chunk.offset
        return predictions

    def length(self, theta: ndarray) -> float:
        """Return the norm of θ, or of a step, with each column in units of its spread."""
        return float(np.linalg.norm(self.column_rms * theta))

    def null_model(self, loss: Loss) -> ndarray:
        """Return a θ with only an intercept, which is about right for a likelihood."""
        theta = np.zeros(len(self.column_rms))
        if self.has_intercept and loss.is_likelihood:
            mean, offset = self.dataset.target_means()
            theta[: self.n_classes] = (loss.link(mean) - offset)[self.targets or slice(None)]
        return theta

    def target_spread(self) -> float:
        """Return the typical size of y, beyond what an intercept would take up."""
        centre = self.dataset.target_median() if self.has_intercept else 0.0
        return float(self.dataset.target_spread(centre)[self.targets or slice(None)][0])

    def evaluate(
        self, loss: Loss, theta: ndarray, request: HessianRequest | None = None
    ) -> Evaluation:
        """Make one pass for the mean loss at θ, its gradient and any requested Hessian."""
        as_rows = (
            request is not None
            and not request.as_matrix
            and (request.by_qr or self.dataset.n_obs * self.n_classes <= len(request.entries))
        )
        has_pearson = request is not None and getattr(loss, "is_canonical", False)
        # A family's Hessian leaves out the rows of negative curvature only where it must.
        has_two_parts = loss.is_likelihood and not (loss.is_convex or as_rows or request is None)
        spectrum = None
        products = self._products()
        if request is not None and request.as_operator is not None:
            as_rows = False
            spectrum = self._spectrum_for(request.as_operator)
        elif request is not None:
            size = len(request.entries)
            products = self._products(size**2, size if as_rows or self.n_classes > 1 else 0)

        def visit(chunk: Chunk) -> LossSums:
            chunk = self.prepare(chunk)
            predictions = self.predict(chunk, theta)
            values, scores, curvatures = loss.evaluate(predictions, chunk.y)
            concavities = np.maximum(-curvatures, 0) if has_two_parts else None
            if not loss.is_convex:
                curvatures = np.maximum(curvatures, 0)
            sizes = predictions
            if self.n_classes > 1 and chunk.offset is not None:
                sizes = np.where(chunk.offset > IMPOSSIBLE, predictions, 0)
            weighted_values = weigh(chunk, values)
            weighted_scores = weigh(chunk, scores)
            scalars = [
                weighted_values.sum(),
                np.vdot(weighted_values, values),
                np.vdot(weighted_scores, scores),
                weigh(chunk, curvatures).sum(),
                np.vdot(weigh(chunk, sizes), sizes),
                np.vdot(weighted_scores, scores / (curvatures + 1e-200)) if has_pearson else np.nan,
            ]
            hessian: Any = None
            if request is not None:
                curvatures = damp(request, curvatures, scores, predictions, chunk.y)
                shares = loss.inverse_link(predictions) if self.n_classes > 1 else None
                if request.as_operator is not None:
                    is_float32 = spectrum is not None and spectrum.suits_float32
                    hessian = [self._piece(chunk, curvatures, shares, is_float32)]
                elif shares is None:
                    hessian = chunk_hessian(chunk, curvatures, request.entries, as_rows)
                    if concavities is not None:
                        negative = chunk_hessian(chunk, concavities, request.entries, False)
                        hessian = np.stack([hessian, negative])
                else:
                    hessian = chunk_softmax_hessian(
                        chunk, curvatures, shares, request.entries, as_rows
                    )
            return LossSums(np.array(scalars), self._sum_scores(chunk, weighted_scores), hessian)

        with np.errstate(invalid="ignore", over="ignore"):
            sums = self.dataset.reduce(visit, partial(_merge, as_rows), products)
        return self._means(loss, theta, sums, request, as_rows)

    def gradient(self, loss: Loss, theta: ndarray, part: "TargetDesign | None" = None) -> ndarray:
        """Make a lighter pass, for the gradient of the mean loss alone.

        With `part`, which comes from `with_columns`, θ has entries for those columns only.
        """

        def visit(given: Chunk) -> ndarray:
            chunk = self.prepare(given)
            predictions = self.predict(part.prepare(given) if part else chunk, theta)
            scores = loss.derivative(predictions, chunk.y)
            return self._sum_scores(chunk, weigh(chunk, scores))

        with np.errstate(invalid="ignore", over="ignore"):
            return self.dataset.reduce(visit, np.add, self._products()) / self.dataset.total_weight

    def magnitude(self, at: Evaluation) -> float:
        """Return the size of the terms that add up to a prediction."""
        return self.length(at.theta) + at.prediction_size

    def gradient_noise(self, at: Evaluation) -> ndarray:
        """Return what rounding adds to each entry of the gradient."""
        return EPS * (at.score_size + at.mean_curvature * self.magnitude(at)) * self.column_rms

    def optimality_error(self, at: Evaluation, penalty: PenaltyWeights) -> float:
        """Return the largest violation of the optimality conditions, in units of rounding."""
        # An unpenalised column may depend on the others, up to the rounding of the input itself.
        input_noise = self.noise * ~penalty.penalised * (at.score_size / 32)
        noise = self.gradient_noise(at) + input_noise + 1e-300
        return float((penalty.violation(at.theta, at.gradient) / noise).max())

    def _sum_scores(self, chunk: Chunk, scores: ndarray) -> ndarray:
        """Return the chunk's part of the gradient, from its rows' weighted scores."""
        sums = accurate_rmatvec(chunk.X, scores) if self.is_sparse else chunk.X.rmatvec(scores)
        return sums.ravel()

    def _means(
        self,
        loss: Loss,
        theta: ndarray,
        sums: LossSums,
        request: HessianRequest | None,
        as_rows: bool,
    ) -> Evaluation:
        total = self.dataset.total_weight
        value, value_square, score_square, curvature, prediction_square, pearson = (
            sums.scalars / total
        ).tolist()
        score_size = math.sqrt(score_square)
        # A likelihood's exp(η) is rounded even where η is zero.
        size = math.sqrt(max(prediction_square, 0.1 * loss.is_likelihood))
        rounding = 64 * EPS * (math.sqrt(value_square) + score_size * size)
        found = Evaluation(
            theta,
            value,
            rounding,
            sums.gradient / total,
            score_size,
            curvature,
            size,
            pearson=pearson,
        )
        if request is None or sums.hessian is None or not found.is_finite:
            return found
        if request.as_operator is not None:
            spectrum = self._spectrum_for(request.as_operator)
            operator = HessianOperator(
                sums.hessian,
                self.dataset.n_obs,
                self.has_intercept,
                self.is_sparse,
                loss.is_quadratic,
                spectrum,
            )
            return found._replace(hessian=operator)
        if sums.hessian.ndim == 3:
            sums = sums._replace(hessian=difference_if_definite(*sums.hessian))
        if request.as_matrix:
            return found._replace(hessian=sums.hessian / total)
        if as_rows:
            diagonal = sum_squares(sums.hessian) / total
            root = np.divide(sums.hessian.T, math.sqrt(total), order="C")
        else:
            diagonal = sums.hessian.diagonal() / total
            root = gram_root(sums.hessian / total)[0]
        is_flat = diagonal * (size + 1) < 1e-30 * score_size * self.column_rms[request.entries] ** 2
        return found._replace(hessian=root, flat_entries=request.entries[is_flat])

    def _products(self, hessian_size: int = 0, row_size: int = 0) -> Products | None:
        if not self.multiplies_only:
            return None
        return Products(len(self.column_rms) + hessian_size, self.n_classes + row_size)

    def _spectrum_for(self, l2: ndarray) -> GramSpectrum | None:
        """Return what preconditions dense softmax. One serves every multiple of the same ridge."""
        if self.is_sparse or self.n_classes == 1:
            return None
        if self._spectrum is None:
            gram = self.gram
            if gram is None:
                gram = self.reduce(lambda c: c.X.gram(c.weights_or_ones()[:, None]), np.add)
                gram /= self.dataset.total_weight
            shares = l2[:: self.n_classes][int(self.has_intercept) :] / l2.max()
            self._spectrum = GramSpectrum.of(gram, self.has_intercept, shares)
        return self._spectrum

    def _piece(
        self, chunk: Chunk, curvatures: ndarray, shares: ndarray | None, is_float32: bool
    ) -> HessianPiece:
        """Return a chunk's part of a Hessian that is kept for products."""
        # Weights of mean 1 lie within float32's range.
        weights = chunk.weights_or_ones()[:, None] * (
            self.dataset.n_obs / self.dataset.total_weight
        )
        if shares is None:
            return HessianPiece(chunk.X, weights * curvatures, None)
        diagonal = weights * (curvatures + shares**2)
        coupling = np.sqrt(weights) * shares
        if not is_float32 or not len(shares):
            return HessianPiece(chunk.X, diagonal, coupling)
        start = int(chunk.numbers[0])
        if start not in self._float32_blocks:
            self._float32_blocks[start] = DenseBlock(chunk.X.dense().astype(np.float32))
        return HessianPiece(self._float32_blocks[start], *map(_to_float32, (diagonal, coupling)))

    def _with_dense_copy(self, chunk: Chunk) -> "TargetDesign":
        """Return the design of this chunk alone, read once and for all."""
        _, block, y, weights, offset = self.read(chunk) if self.read else chunk
        X = block.dense()
        X = np.asarray(X, order=quick_order(X))
        dataset = ArrayDataset(X, y, weights, offset, Schema(X.shape[1], None, 0.0))
        return replace(self, dataset=dataset, read=None, targets=None)


def _pinned_entries(basis: Basis, n_classes: int) -> ndarray | None:
    """Mask dependent columns, and the last class where adding to every class alike is free."""
    if n_classes == 1 and basis.null_space is None:
        return None
    is_pinned = np.zeros((len(basis.penalty.l1), n_classes), bool)
    if n_classes > 1:
        is_pinned[:, -1] = ~basis.penalty.penalised
    if basis.null_space is not None and basis.dependence is not None:
        is_pinned[basis.dependence.dependent] = True
    return is_pinned.ravel()


def _read(basis: Basis, follows_residual: bool, targets: slice, chunk: Chunk) -> Chunk:
    design = basis.design
    if basis.matrix is None:
        X = design.term_block(chunk)
    elif isinstance(basis.matrix, RowMix):  # a wide design is read whole
        X = DenseBlock(basis.matrix.terms)
    else:
        X = DenseBlock(design.block(chunk).matvec(basis.matrix[:, design.first_term :]))
    y = chunk.y[:, targets].astype(np.float64, copy=False)
    offset = None if chunk.offset is None else chunk.offset[:, targets].astype(np.float64)
    if not follows_residual:
        return Chunk(chunk.numbers, X, y, chunk.weights, offset)
    y = y - design.shift[design.n_params :][targets]
    return Chunk(chunk.numbers, X, y if offset is None else y - offset, chunk.weights, None)


def _to_float32(values: ndarray) -> ndarray:
    """Convert, with zero for what is so small that arithmetic on it would be slow."""
    return np.where(values > 1e-15, values, 0).astype(np.float32)


def _merge(as_rows: bool, a: LossSums, b: LossSums) -> LossSums:
    hessian = None
    if a.hessian is not None and b.hessian is not None:
        hessian = (
            compressed(np.vstack([a.hessian, b.hessian])) if as_rows else a.hessian + b.hessian
        )
    return LossSums(a.scalars + b.scalars, a.gradient + b.gradient, hessian)
