"""What dshift writes: datasets, runs, models, predictions and histories."""
