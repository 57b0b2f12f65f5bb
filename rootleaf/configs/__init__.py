"""Recipes. Each file here without a leading underscore is one, except `base`."""
