"""Pictures, as bytes, paths or a folder."""
