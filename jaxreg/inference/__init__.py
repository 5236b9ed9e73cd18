"""Covariances, standard errors and the summary table."""
