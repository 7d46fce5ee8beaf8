"""The vocabulary, and what every method is made of: losses, the inner loop, rules, gradients and adapters."""
