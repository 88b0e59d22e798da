"""What is asked of a finished fit. Each function takes one fit; `Fit` maps it over a batch."""
