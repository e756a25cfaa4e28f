"""A candidate is some columns, an encoder and a head."""
