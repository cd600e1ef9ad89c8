"""Makes a model without an If of each way through it, so that no pass need know of subgraphs."""
