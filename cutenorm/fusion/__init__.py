"""`fuse`, and the recogniser that turns plain torch code into a formula."""
