"""What the estimators with a network share: its prediction is blended with the votes of near stored rows."""
