"""`alloc`, `Buffer` and `Pool`."""
