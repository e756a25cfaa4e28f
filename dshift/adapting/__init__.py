"""Fitting a committee to each domain of a target, and deciding how. Arrays in, arrays out."""
