"""Loading, overriding, checking and resolving a recipe."""
