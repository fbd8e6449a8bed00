"""Pieces that several kinds of kernel use."""
