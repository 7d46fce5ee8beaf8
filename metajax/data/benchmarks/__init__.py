"""The published data sets: their downloads, decoding and splits."""
