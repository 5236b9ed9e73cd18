"""A fitted model as a file, and back."""

from os import PathLike
from typing import Any, TypeVar

import numpy as np

from jaxreg.api.predictor import Predictor
from jaxreg.api.records import attributes_by_key, read_document, write_document
from jaxreg.data.feature_maps import UserFunction
from jaxreg.data.missing import NONE_MISSING
from jaxreg.errors import InputError
from jaxreg.inference.covariance import Inference
from jaxreg.solvers.problem import Estimate
from jaxreg.traced.diagnosis import Diagnosis

Model = TypeVar("Model", bound=Predictor)

# The keys of the file, each with the attribute that holds its value. The keys must never change.
_OF_MODEL = attributes_by_key(
    "n_obs converged loss penalty classes scaling history targets has_offset terms notations",
    targets="_target_names",
    has_offset="_has_offset",
    terms="_schema",
    notations="_notations",
)
_OF_ESTIMATE = attributes_by_key(
    "rank rss tss likelihood geometry shifted separation",
    geometry="covariance_factor",
    shifted="shifted_model",
)
_OF_INFERENCE = attributes_by_key(
    "lead log_weights is_penalised cov clusters middle gaps means",
    lead="n_ones",
    middle="meat",
    gaps="missing_counts",
)
_OF_DIAGNOSIS = attributes_by_key("verdict smoothness stable_rate condition_number")
_LACKED_BY_OLD_VERSIONS = {"notations": (), "gaps": NONE_MISSING, "means": None, "separation": None}


def write_model(model: Predictor, diagnosis: Diagnosis, path: str | PathLike[str]) -> None:
    if isinstance(model.features, UserFunction):
        raise InputError(
            "this model's features are your own function, and a saved model holds no code; "
            "apply the function to X yourself, and fit on the result"
        )
    inference = model._inference
    saved_diagnosis = {"text": str(diagnosis)} | _values(diagnosis, _OF_DIAGNOSIS)
    content = {
        "names": model.names,
        "coef": model.coef.tolist(),
        "intercept": np.asarray(model.intercept).tolist(),
        **_values(model, _OF_MODEL),
        "diagnosis": None if model.history is None else saved_diagnosis,
        "statistics": _values(inference.estimate, _OF_ESTIMATE) | _values(inference, _OF_INFERENCE),
    }
    write_document(path, "model", content)


def read_model(path: str | PathLike[str], cls: type[Model]) -> Model:
    def build(saved: dict[str, Any]) -> Model:
        content = _LACKED_BY_OLD_VERSIONS | saved | saved["statistics"]
        schema = content["terms"]
        b = np.array(content["intercept"], float)
        coef = np.array(content["coef"], float).reshape(schema.n_terms, *b.shape)
        diagnosis = None
        if content["diagnosis"]:
            diagnosis = Diagnosis(content["diagnosis"]["text"])
            vars(diagnosis).update(_keywords(content["diagnosis"], _OF_DIAGNOSIS))
        estimate = Estimate(
            w=coef.reshape(len(coef), b.size).copy(),
            b=b.flatten(),
            converged=content["converged"],
            history=content["history"],
            loss=content["loss"],
            run=diagnosis,
            **_keywords(content, _OF_ESTIMATE),
        )
        inference = Inference(
            estimate,
            n_obs=content["n_obs"],
            features=schema.features,
            **_keywords(content, _OF_INFERENCE),
        )
        intercept = b if b.ndim else float(b)
        return cls(coef, intercept, _inference=inference, **_keywords(content, _OF_MODEL))

    return read_document(path, "model", build)


def _values(source: object, attributes: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(source, name) for key, name in attributes.items()}


def _keywords(content: dict[str, Any], attributes: dict[str, str]) -> dict[str, Any]:
    return {name: content[key] for key, name in attributes.items()}
