"""Comparing fits to the same rows: information criteria, and the likelihood-ratio test."""

from jaxlik.comparison.criteria import Comparison, compare
from jaxlik.comparison.ratio_test import RatioTest, likelihood_ratio_test

__all__ = ["Comparison", "RatioTest", "compare", "likelihood_ratio_test"]
