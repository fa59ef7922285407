"""Building: a network and its configuration become the arguments of `tempra.build`."""
