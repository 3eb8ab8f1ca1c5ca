"""Wavelet cyclic spectra, order tracking, and the lines and features that are measured on them."""
