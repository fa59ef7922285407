"""From kernels to machine code, one package for each kind of device."""
