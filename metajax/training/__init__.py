"""Many tasks: meta-gradients across devices, the training loop, evaluation and run folders."""
