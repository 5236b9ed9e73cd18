"""Plots, by matplotlib. Each draws on `ax`, or on a new figure, and returns the axes."""

from jaxreg.plot.descent import contours, loss_curve, sweep
from jaxreg.plot.fits import fitted_curve, qq, residuals
from jaxreg.plot.tuning import coefficient_path, validation_curve

__all__ = [
    "coefficient_path",
    "contours",
    "fitted_curve",
    "loss_curve",
    "qq",
    "residuals",
    "sweep",
    "validation_curve",
]
