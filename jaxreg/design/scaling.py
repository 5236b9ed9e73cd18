"""Learning the scaling of a design's terms."""

from jaxreg.design.design import Design
from jaxreg.design.statistics import ColumnMoments, about_mean
from jaxreg.errors import InputError
from jaxreg.model.scaling import Method, Scaling, from_statistics


def learn_design_scaling(design: Design, method: Method) -> Scaling:
    """Return the scaling of the user's own terms. It centres them only if there is an intercept."""
    if design.dataset.schema.is_centred:
        measured = type(design)(design.dataset.uncentred(), True)
    else:
        measured = design.with_intercept()
    if measured.dataset.is_in_memory:
        moments = measured.measure_moments(with_extremes=method != "zscore")
        measured.check_values(moments.squares)
    else:
        moments = ColumnMoments.of(measured.statistics())
        if method != "zscore" and moments.extremes is None:
            raise InputError('a RowSummary keeps no extremes, so its only scale is "zscore"')
    return scaling_from_moments(measured, method, design.has_intercept, moments)


def scaling_from_moments(
    measured: Design, method: Method, centre: bool, moments: ColumnMoments
) -> Scaling:
    """Return the scaling of a design's terms, given the moments of its columns."""
    schema, total = measured.dataset.schema, measured.dataset.total_weight
    shift = measured.term_part(measured.shift)
    sums = measured.term_part(moments.sums)
    variance = about_mean(measured.term_part(moments.squares), sums, total) / total
    variance *= variance > schema.absolute_rounding**2
    low = high = None
    if moments.extremes is not None:
        low, high = shift + measured.term_part(moments.extremes.T).T
    mean = shift + sums / total
    return from_statistics(method, centre, mean, variance, low, high, schema.rounding)
