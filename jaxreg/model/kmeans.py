"""Seeded k-means."""

from typing import Any, NamedTuple

from jaxreg.backend import AnyArray, Array, ArrayLike, jax, jnp, namespace
from jaxreg.errors import InputError, require_count
from jaxreg.model.compiled import compiled
from jaxreg.model.linear import as_floats, as_key, matmul, weights_or_ones

_TRIALS = 16  # candidates for each starting centre; the best one is kept


class Clusters(NamedTuple):
    centres: Array  # (k, d)
    labels: Array  # (n,), each row's nearest centre
    inertia: Array  # the weighted sum of squared distances to those centres


class _State(NamedTuple):
    centres: Array
    labels: Array
    has_changed: ArrayLike  # whether the last step moved a row to another centre
    step: ArrayLike


@compiled("k")
def kmeans(
    X: ArrayLike, k: int, seed: Any = 0, *, weights: ArrayLike | None = None, steps: Any = 300
) -> Clusters:
    """Find k centres by greedy k-means++ and then at most `steps` of Lloyd's iteration.

    A 1-D X is one feature. `seed` is a whole number or a JAX key. A row of weight 3 counts as
    three equal rows, in the seeding too.
    """
    require_count("k", k, least=1)
    rows, share = as_floats(X, weights)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim != 2 or len(rows) < k:
        raise InputError(f"k-means needs k = {k} rows or more, but X has shape {rows.shape}")
    share = weights_or_ones(share, rows)

    origin = (matmul(share, rows) / share.sum())[None]
    rows = rows - origin

    def nearest(centres: Array) -> Array:
        return squared_distances(rows, centres).argmin(axis=1)

    def move(state: _State) -> _State:
        centres, labels, _, step = state
        mass = jax.ops.segment_sum(share, labels, k)[:, None]
        total = jax.ops.segment_sum(share[:, None] * rows, labels, k)
        centres = jnp.where(mass > 0, total / jnp.where(mass > 0, mass, 1), centres)
        relabelled = nearest(centres)
        has_changed = ((relabelled != labels) & (share > 0)).any()
        return _State(centres, relabelled, has_changed, step + 1)

    def should_move(state: _State) -> ArrayLike:
        return state.has_changed & (state.step < steps)

    start = _seed_centres(rows, share, k, as_key(seed))
    first = _State(start, nearest(start), has_changed=True, step=0)
    centres, labels, _, _ = jax.lax.while_loop(should_move, move, first)
    inertia = (share[:, None] * (rows - centres[labels]) ** 2).sum()
    return Clusters(centres + origin, labels, inertia)


def squared_distances(rows: AnyArray, centres: AnyArray) -> AnyArray:
    """Return the (n, k) squared distances. They lose digits unless the rows are centred."""
    xp = namespace(rows)
    cross = matmul(rows, centres.T) if xp is jnp else rows @ centres.T
    distances = (rows**2).sum(axis=1)[:, None] - 2 * cross + (centres**2).sum(axis=1)[None]
    return xp.maximum(distances, 0)


def _seed_centres(rows: Array, share: Array, k: int, key: Array) -> Array:
    """Draw each centre from the rows, in proportion to their squared distance from the others."""

    def add_centre(distances: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        is_first, draws = step
        cumulative = jnp.cumsum(
            share * jnp.where(is_first | ~(share * distances).any(), 1, distances)
        )
        candidates = rows[(cumulative[:, None] <= draws[None] * cumulative[-1]).sum(axis=0)]
        trial_distances = jnp.minimum(distances[:, None], squared_distances(rows, candidates))
        best = jnp.where(is_first, 0, matmul(share, trial_distances).argmin())
        return trial_distances[:, best], candidates[best]

    draws = jax.random.uniform(key, (k, _TRIALS), rows.dtype)
    far = jnp.full_like(share, jnp.finfo(share.dtype).max)
    return jax.lax.scan(add_centre, far, (jnp.arange(k) == 0, draws))[1]
