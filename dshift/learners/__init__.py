"""Classifiers whose class scores serve as feature maps. Each is stored as plain arrays."""
