"""Classes, their examples and the classifier that they give, from vectors alone."""
