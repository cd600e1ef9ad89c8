"""Training: losses, optimizers, the step graph, checkpoints and `Trainer`."""
