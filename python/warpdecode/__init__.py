"""A Mixture-of-Experts layer for decode-sized batches."""
