"""Whether a batch is fit to be labelled, and how earlier predictions turned out. Arrays in, plain values out."""
