"""Python loops whose count is a size of the inputs, which become `Loop` nodes."""
