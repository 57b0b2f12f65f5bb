"""Taxonomies, and classifiers made of a root and its leaves (Katole et al., 2015)."""
