"""Turns saved benchmark results into the tables and plots of the docs."""
