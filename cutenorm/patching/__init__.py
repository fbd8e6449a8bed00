"""`patch`: makes the norm modules of an eager model run our kernels."""
