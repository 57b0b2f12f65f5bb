"""Recipes. Each file here is one, except `base`."""
