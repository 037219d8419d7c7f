"""The compiled modules, and the table of callbacks that they are given."""
