"""What every part uses: enumerations, value types, error reporting and an engine's metadata."""
