"""The functions that write models: they dispatch on the source, check the result, and write it."""
