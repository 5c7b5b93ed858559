"""Train one model: `fit`, the `FittedModel` that it returns, and the scikit-learn estimators."""
