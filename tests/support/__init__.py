"""What the tests share: small models, oracles, and Triton's interpreter as a device."""
