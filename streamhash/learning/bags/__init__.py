"""Networks for bags: one scores each instance and pools the scores, and one looks at the bag as a whole."""
