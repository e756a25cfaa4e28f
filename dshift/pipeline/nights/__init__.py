"""What a job does with the batches of its recent nights, when their labels come."""
