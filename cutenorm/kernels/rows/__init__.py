"""The kernels that normalise rows, forward and backward."""
