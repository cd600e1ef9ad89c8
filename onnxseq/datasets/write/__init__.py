"""From chunks of rows with their results to one file."""
