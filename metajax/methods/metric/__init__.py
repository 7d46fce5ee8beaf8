"""Methods that compare embeddings, each a few lines over `metric_based`."""
