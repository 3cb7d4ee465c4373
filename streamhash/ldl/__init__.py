"""Estimators of label distributions."""
