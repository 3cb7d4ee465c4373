"""Cross-validation, sweeps, the measures of a fitted model, and plots."""
