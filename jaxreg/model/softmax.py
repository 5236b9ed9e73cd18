"""The likelihood of many classes, and its Hessian, which couples them."""

from dataclasses import dataclass, field

from jaxreg.backend import AnyArray, namespace, register
from jaxreg.model.family import Family


@register
@dataclass(frozen=True)
class Softmax(Family):
    """−log softmax(z)[y], for a score z = x·w + b of each class.

    The pure functions take y as class numbers from 0, or as one-hot rows. `solve` needs
    `classes`, their count, only for class numbers that are traced.
    """

    classes: int | None = field(default=None, metadata={"static": True})

    title = "Softmax regression"
    max_curvature = 0.5
    domain = (0, 1)
    is_canonical = is_classifier = is_joint = True

    def value(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        xp = namespace(prediction)
        top, odds = _odds_against_top(prediction)
        top_score = xp.where(top, prediction, 0).sum(axis=-1, keepdims=True)
        return y * (xp.log1p(odds.sum(axis=-1, keepdims=True)) + (top_score - prediction))

    def derivative(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        probability, complement = _probabilities(prediction)
        return probability * (y.sum(axis=-1, keepdims=True) - y) - complement * y

    def curvature(self, prediction: AnyArray, y: AnyArray) -> AnyArray:
        """Return the diagonal of each row's Hessian. Off it stands −pⱼ·pₖ, for probabilities p."""
        probability, complement = _probabilities(prediction)
        return probability * complement

    def inverse_link(self, prediction: AnyArray) -> AnyArray:
        return _probabilities(prediction)[0]

    def growth_rate(self, direction: AnyArray, y: AnyArray) -> AnyArray:
        """Return how fast each class gains on the row's own."""
        return direction - (y * direction).sum(axis=-1, keepdims=True)


def softmax_hessian(Z: AnyArray, curvature: AnyArray, coupling: AnyArray) -> AnyArray:
    """Return the Hessian Σᵢ zᵢzᵢᵀ ⊗ Hᵢ over the rows of Z, for a (p, k) θ flattened by rows.

    Hᵢ has row i of `curvature` on its diagonal, and −ccᵀ off it, where c is row i of `coupling`:
    the class probabilities times the square root of the row's weight.
    """
    xp = namespace(Z)
    n, p = Z.shape
    k = curvature.shape[1]
    coupled = (Z[:, :, None] * coupling[:, None]).reshape(n, p * k)
    within = Z.T @ (Z[:, :, None] * curvature[:, None]).reshape(n, p * k)
    within = within.reshape(p, p, k).transpose(0, 2, 1)[..., None]
    same_class = xp.eye(k, dtype=bool)[None, :, None]
    between = -(coupled.T @ coupled).reshape(p, k, p, k)
    return xp.where(same_class, within, between).reshape(p * k, -1)


def softmax_hessian_root(probability: AnyArray) -> AnyArray:
    """Return, for each row of probabilities p, a (k, k) matrix R with RᵀR = diag(p) − ppᵀ."""
    xp = namespace(probability)
    identity = xp.eye(probability.shape[1], dtype=probability.dtype)
    return xp.sqrt(probability)[:, :, None] * (identity[None] - probability[:, None])


def _odds_against_top(scores: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return a mask of each row's top class, and the odds of every other class against it."""
    xp = namespace(scores)
    best = scores.argmax(axis=-1, keepdims=True)
    top = xp.arange(scores.shape[-1], dtype=best.dtype)[None] == best
    return top, xp.where(top, 0, xp.exp(scores - xp.take_along_axis(scores, best, axis=-1)))


def _probabilities(scores: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the class probabilities p and 1 − p, both accurate when p is nearly 1."""
    xp = namespace(scores)
    top, odds = _odds_against_top(scores)
    others = odds.sum(axis=-1, keepdims=True)
    probability = xp.where(top, 1, odds) / (1 + others)
    return probability, xp.where(top, others / (1 + others), 1 - probability)
