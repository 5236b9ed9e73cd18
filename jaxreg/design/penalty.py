"""A user's penalty in the terms of a design: with numbers for each parameter, and its groups."""

from dataclasses import replace

import numpy as np

from jaxreg.data.schema import Schema
from jaxreg.design.design import Design
from jaxreg.errors import InputError, suggestion
from jaxreg.model.group_lasso import GroupLasso
from jaxreg.model.penalties import BaseElasticNet, Penalty, PenaltyWeights
from jaxreg.model.proximal import ProximalCustom, ProximalGroups, ProximalPenalty
from jaxreg.model.subclasses import is_overridden


def penalty_weights(design: Design, penalty: Penalty | None) -> PenaltyWeights:
    """Return each parameter's share of a penalty on the scaled coefficients."""
    p = design.n_params
    weights = PenaltyWeights(np.zeros(p), np.zeros(p), np.zeros(p, bool))
    if penalty is None:
        return weights
    terms = slice(design.first_term, None)
    units = np.ones(p - design.first_term) if design.scale is None else design.scale
    if isinstance(penalty, BaseElasticNet) and penalty.is_elastic_net:
        l1, l2 = penalty.strengths(units)
        weights.l1[terms] = l1 * units
        weights.l2[terms] = l2 * units**2
        weights.positive[terms] = penalty.positive
        return weights
    if not len(units):
        return weights

    penalty = with_groups(penalty, design.dataset.schema)
    proximal: ProximalPenalty
    if isinstance(penalty, GroupLasso) and not is_overridden(penalty, "value"):
        proximal = ProximalGroups(penalty, units)
    else:
        proximal = ProximalCustom(penalty, units)
    weights.l1[terms] = proximal.marks * units
    return weights._replace(proximal=proximal) if proximal.marks.any() else weights


def with_groups(penalty: Penalty, schema: Schema) -> Penalty:
    """Return a group lasso with a label for each term. Any other penalty is returned as it is."""
    if not isinstance(penalty, GroupLasso):
        return penalty
    given = penalty.groups or {}
    if not isinstance(given, dict):
        if not (schema.columns and len(schema.columns) == len(given) != schema.n_terms):
            return penalty
        given = dict(zip(schema.columns, given, strict=True))
    names, columns = schema.names, schema.groups
    for name in given.keys() - {*names, *columns}:
        raise InputError(f"groups names {name!r}, which X lacks; {suggestion(name, columns)}")
    labels = [given.get(name, given.get(of, of)) for name, of in zip(names, columns, strict=True)]
    return replace(penalty, groups=labels)
