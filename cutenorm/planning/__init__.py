"""Turns a formula and the layouts of its tensors into a plan: which kernels run, on which grids."""
