"""The report of a comparison: its findings, tables and figures, and the outline that orders them."""
