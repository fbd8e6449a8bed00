"""The signatures of cutenorm's own functions and ops. Each turns its options into a formula."""
