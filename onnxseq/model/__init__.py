"""Reading, normalising, editing and saving a model, and its signature."""
