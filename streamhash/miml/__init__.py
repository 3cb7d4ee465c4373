"""Estimators for bags of instances with sets of labels."""
