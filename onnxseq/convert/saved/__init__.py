"""Models that Torch7 or BigDL saved: what the two share."""
