"""Pretrained networks from Hugging Face, in Flax."""
