"""Pretrained encoders of text and pictures: raced, and run once on each distinct row."""
