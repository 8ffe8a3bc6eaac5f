"""Convolution per platform, group normalisation and non-maximum suppression."""
