"""Telling a broken batch from an ordinary new one."""
