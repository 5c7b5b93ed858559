"""Infer what a table does not declare. `tables.infer_dataset` is the entry point.

Inference decides how a cell is parsed. It removes a row or a column only on proof, and raises an InputError
that names the column, a cell and an option if the input is ambiguous.
"""
