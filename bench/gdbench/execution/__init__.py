"""Executes the trials of a study, in this process or on Dask workers, and collects their records."""
