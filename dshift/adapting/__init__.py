"""Pooling maps, adapting them to a target, and deciding on stand-ins which of that to do. Arrays in, arrays out."""
