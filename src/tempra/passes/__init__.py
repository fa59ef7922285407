"""Graph rewrites. They see weights as opaque values, and name no device."""
