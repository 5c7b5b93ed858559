"""Statistics of the result tables: summaries, confidence intervals and verdicts. It produces no text."""
