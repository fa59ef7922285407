"""One module for each subcommand of `tempra`."""
