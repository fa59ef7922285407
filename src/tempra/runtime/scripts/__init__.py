"""Running the script of a model that has control flow, sizes from data, or plugins."""
