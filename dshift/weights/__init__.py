"""Correcting covariate shift by reweighting and rejection sampling."""
