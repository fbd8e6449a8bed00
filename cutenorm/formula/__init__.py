"""A formula is data: a small graph of steps over one row. This package imports neither torch nor the DSL."""
