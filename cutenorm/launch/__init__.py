"""Loads a cubin and launches it, through cuda-python."""
