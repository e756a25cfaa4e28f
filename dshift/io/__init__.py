"""Users' files in; datasets, runs, models and predictions out."""
