"""The Hessian of a loss over some rows Z, on NumPy or JAX arrays.

θ is (columns, k), flattened by rows. k is 1, or the number of classes of a joint loss.
"""

from jaxreg.core.namespace import AnyArray, namespace


def softmax_hessian(Z: AnyArray, curvature: AnyArray, coupling: AnyArray) -> AnyArray:
    """Σᵢ zᵢzᵢᵀ ⊗ Hᵢ, where Hᵢ has `curvature` on its diagonal and −coupling·couplingᵀ off it."""
    xp, (n, p), k = namespace(Z), Z.shape, curvature.shape[1]
    spread = (Z[:, :, None] * coupling[:, None]).reshape(n, p * k)
    own = Z.T @ (Z[:, :, None] * curvature[:, None]).reshape(n, p * k)
    own = own.reshape(p, p, k).transpose(0, 2, 1)[..., None]
    same_class = xp.eye(k, dtype=bool)[None, :, None]
    return xp.where(same_class, own, -(spread.T @ spread).reshape(p, k, p, k)).reshape(p * k, -1)


def softmax_hessian_root(probability: AnyArray) -> AnyArray:
    """(n, k, k): for each row, R with RᵀR = diag(p) − ppᵀ."""
    xp = namespace(probability)
    identity = xp.eye(probability.shape[1], dtype=probability.dtype)
    return xp.sqrt(probability)[:, :, None] * (identity[None] - probability[:, None])
