"""Tools for working on cutenorm. Run them from the repository root, as `python -m scripts.NAME`."""
