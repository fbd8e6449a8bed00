"""Benchmarks, their recorded results, and the regression gate."""
