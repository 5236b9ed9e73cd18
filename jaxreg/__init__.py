"""Fast, accurate and differentiable linear models on JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxreg.core.custom import CustomLoss as CustomLoss
    from jaxreg.core.features import Fourier as Fourier
    from jaxreg.core.features import Polynomial as Polynomial
    from jaxreg.core.features import RadialBasis as RadialBasis
    from jaxreg.core.kmeans import kmeans as kmeans
    from jaxreg.core.likelihoods import Logistic as Logistic
    from jaxreg.core.likelihoods import Poisson as Poisson
    from jaxreg.core.likelihoods import Softmax as Softmax
    from jaxreg.core.losses import Huber as Huber
    from jaxreg.core.losses import Quantile as Quantile
    from jaxreg.core.losses import Squared as Squared
    from jaxreg.core.model import Params as Params
    from jaxreg.core.model import predict as predict
    from jaxreg.core.objective import cost as cost
    from jaxreg.core.objective import gradient as gradient
    from jaxreg.core.penalties import L1 as L1
    from jaxreg.core.penalties import L2 as L2
    from jaxreg.core.penalties import ElasticNet as ElasticNet
    from jaxreg.core.scaling import Scaling as Scaling
    from jaxreg.core.scaling import learn_scaling as learn_scaling
    from jaxreg.data.scattered.sharding import shard as shard
    from jaxreg.data.splits import Split as Split
    from jaxreg.data.splits import split as split
    from jaxreg.errors import ConvergenceError as ConvergenceError
    from jaxreg.errors import InputError as InputError
    from jaxreg.fitting.fit import fit as fit
    from jaxreg.fitting.fit import fit_batches as fit_batches
    from jaxreg.fitting.gradient_check import check_gradient as check_gradient
    from jaxreg.fitting.paths import Path as Path
    from jaxreg.fitting.paths import path as path
    from jaxreg.fitting.result import Fit as Fit
    from jaxreg.fitting.running import RowSummary as RowSummary
    from jaxreg.fitting.saving import load as load
    from jaxreg.fitting.statistics import FitSummary as FitSummary
    from jaxreg.fitting.sweeps import Sweep as Sweep
    from jaxreg.fitting.sweeps import sweep as sweep
    from jaxreg.fitting.tuning import Tuning as Tuning
    from jaxreg.fitting.tuning import tune as tune
    from jaxreg.solvers.descent.options import GradientDescent as GradientDescent
    from jaxreg.solvers.pure.solve import Solution as Solution
    from jaxreg.solvers.pure.solve import Status as Status
    from jaxreg.solvers.pure.solve import solve as solve
    from jaxreg.solvers.training import train as train

__version__ = "0.3.0"

# Names load on first use, so that `jaxreg --help` does not wait for JAX.
_MODULES = {
    "core.custom": ["CustomLoss"],
    "core.features": ["Fourier", "Polynomial", "RadialBasis"],
    "core.kmeans": ["kmeans"],
    "core.likelihoods": ["Logistic", "Poisson", "Softmax"],
    "core.losses": ["Huber", "Quantile", "Squared"],
    "core.model": ["Params", "predict"],
    "core.objective": ["cost", "gradient"],
    "core.penalties": ["ElasticNet", "L1", "L2"],
    "core.scaling": ["Scaling", "learn_scaling"],
    "data.splits": ["Split", "split"],
    "errors": ["ConvergenceError", "InputError"],
    "fitting.fit": ["fit", "fit_batches"],
    "fitting.running": ["RowSummary"],
    "data.scattered.sharding": ["shard"],
    "fitting.gradient_check": ["check_gradient"],
    "fitting.paths": ["Path", "path"],
    "fitting.result": ["Fit"],
    "fitting.saving": ["load"],
    "fitting.statistics": ["FitSummary"],
    "fitting.sweeps": ["Sweep", "sweep"],
    "fitting.tuning": ["Tuning", "tune"],
    "solvers.descent.options": ["GradientDescent"],
    "solvers.pure.solve": ["Solution", "Status", "solve"],
    "solvers.training": ["train"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("estimators", "metrics", "plot"):
        return import_module(f"jaxreg.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxreg' has no attribute {name!r}")
    if _HOMES[name].startswith("core."):  # the user's own `jit` must know these classes
        import_module("jaxreg.core.deferred").load_jax()
    globals()[name] = getattr(import_module(f"jaxreg.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__", "metrics", "plot"]
