"""Convolutions in the forms that train fast on a CPU."""
