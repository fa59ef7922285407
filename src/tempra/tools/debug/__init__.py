"""`tempra debug`: where an engine goes wrong, and why."""
