"""Where a model's batch, steps and padding are, and the inputs that follow from that."""
