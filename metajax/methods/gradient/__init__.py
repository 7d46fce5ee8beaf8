"""Methods that adapt by gradient descent, each a few lines over `gradient_based`."""
