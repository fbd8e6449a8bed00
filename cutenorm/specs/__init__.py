"""Frozen descriptions of kernels: what each computes, its shape, and its architecture. They are the cache keys."""
