"""Learning first filters without labels, as convolutional RBMs (Lee et al., 2009)."""
