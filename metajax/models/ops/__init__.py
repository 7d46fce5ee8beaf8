"""Everything that depends on the backend: faster convolution and pooling, and putting them into any model."""
