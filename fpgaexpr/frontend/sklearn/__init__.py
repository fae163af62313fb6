"""The front end for fitted scikit-learn estimators, XGBoost's and LightGBM's included."""

from .tracing import trace

__all__ = ["trace"]
