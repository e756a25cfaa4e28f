"""Feature maps, and the recipes that fit them. Arrays in, arrays out."""
