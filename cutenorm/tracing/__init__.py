"""From torch code to a formula, with one cache of traces for `fuse` and `patch`."""
