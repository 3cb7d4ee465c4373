"""Cross-validation, sweeps and plots."""
