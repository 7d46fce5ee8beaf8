"""A pretrained language model as a few-shot learner."""
