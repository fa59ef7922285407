"""One driver for each kind of device, behind the types of `interface`."""
