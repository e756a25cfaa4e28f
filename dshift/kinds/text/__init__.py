"""Free text, by its word and character n-grams."""
