"""A folder as the output: workers read and write their own parts, and the job only counts."""
