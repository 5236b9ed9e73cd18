"""Plots, by matplotlib. Each draws on `ax`, or on a new figure, and returns the axes."""

from jaxreg.plot.fits import fitted_curve, qq, residuals
from jaxreg.plot.training import coefficient_path, contours, loss_curve, sweep, validation_curve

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
