"""Benchmark gdbench against tuned peers and the hardware's lower bounds, with a table and figure per part."""
