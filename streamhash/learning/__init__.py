"""The numerics that estimators share: samples, moments, ridge regression, landmarks and the networks."""
