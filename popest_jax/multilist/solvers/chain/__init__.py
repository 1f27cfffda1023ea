"""The chain's fast solver: exp(Q) as a few triangular solves over the lattice of sets."""
