"""The result directory: an append-only journal of finished work, and the tables built from it."""
