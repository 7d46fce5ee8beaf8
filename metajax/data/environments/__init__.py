"""Tasks of reinforcement learning."""
