"""A `Fit` as a file, and back."""

from os import PathLike
from typing import Any

import numpy as np

from jaxreg.api.records import read_document, write_document
from jaxreg.api.result import Fit
from jaxreg.data.feature_maps import UserFunction
from jaxreg.data.missing import MissingCounts
from jaxreg.errors import InputError
from jaxreg.inference.covariance import Inference
from jaxreg.solvers.problem import Estimate
from jaxreg.traced.diagnosis import Diagnosis

_OF_FIT = "n_obs", "converged", "loss", "penalty", "classes", "scaling", "history"
_OF_ESTIMATE = "rank", "rss", "tss", "likelihood", "geometry", "shifted"
_ATTRIBUTES = {"geometry": "covariance_factor", "middle": "meat"}  # where they differ from the keys
_OF_INFERENCE = "lead", "log_weights", "is_penalised", "cov", "clusters", "middle", "gaps", "means"
_LACKED_BY_VERSION_1 = {"gaps": MissingCounts(), "means": None}


def save(fit: Fit, path: str | PathLike[str]) -> None:
    if isinstance(fit.features, UserFunction):
        raise InputError(
            "this model's features are your own function, and a saved model holds no code; "
            "apply the function to X yourself, and fit on the result"
        )
    inference, diagnosis = fit._inference, fit.diagnosis
    content = {
        "names": fit.names,
        "coef": fit.coef.tolist(),
        "intercept": np.asarray(fit.intercept).tolist(),
        **_attributes(fit, _OF_FIT),
        "targets": fit._target_names,
        "has_offset": fit._has_offset,
        "terms": fit._schema,
        "notations": fit._notations,
        "diagnosis": None if fit.history is None else {"text": str(diagnosis), **vars(diagnosis)},
        "statistics": _attributes(inference.estimate, _OF_ESTIMATE)
        | _attributes(inference, _OF_INFERENCE),
    }
    write_document(path, "model", content)


def load(path: str | PathLike[str]) -> Fit:
    """The model that `Fit.save` wrote. It predicts bit for bit the same."""
    return read_document(path, "model", _build)


def _build(content: dict[str, Any]) -> Fit:
    statistics = _LACKED_BY_VERSION_1 | content["statistics"]
    terms, diagnosis = content["terms"], None
    b = np.array(content["intercept"], float)
    coef = np.array(content["coef"], float).reshape(terms.count, *b.shape)
    if content["diagnosis"]:
        diagnosis = Diagnosis(content["diagnosis"].pop("text"))
        vars(diagnosis).update(content["diagnosis"])
    estimate = Estimate(
        coef.reshape(len(coef), b.size).copy(),
        b.flatten(),
        **{_ATTRIBUTES.get(key, key): statistics[key] for key in _OF_ESTIMATE},
        **{key: content[key] for key in ("converged", "history", "loss")},
        run=diagnosis,
    )
    return Fit(
        coef=coef,
        intercept=b if b.ndim else float(b),
        **{key: content[key] for key in _OF_FIT},
        _schema=terms,
        _inference=Inference(
            estimate,
            n_obs=content["n_obs"],
            features=terms.features,
            **{_ATTRIBUTES.get(key, key): statistics[key] for key in _OF_INFERENCE},
        ),
        _target_names=content["targets"],
        _has_offset=content["has_offset"],
        _notations=content.get("notations", ()),
    )


def _attributes(source: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: getattr(source, _ATTRIBUTES.get(key, key)) for key in keys}
