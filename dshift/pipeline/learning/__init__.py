"""The stages of `select` for maps that learn: sample, split, fit, embed, evaluate, reduce."""
