"""What `python -m cutenorm` runs."""
