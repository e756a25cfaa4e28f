"""`update`: late labels are kept, a challenger learns from them, and it takes over if it is better."""
