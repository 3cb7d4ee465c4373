"""The numerics that estimators share: samples, moments, ridge regression and landmarks."""
