"""Dates and times: their hour, weekday and season, and the gaps between them."""
