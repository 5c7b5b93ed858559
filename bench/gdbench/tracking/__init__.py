"""Regression tracking: the speed and accuracy of the working tree against a revision, and over time."""
