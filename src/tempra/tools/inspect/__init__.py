"""`tempra inspect`: what a model or an engine holds."""
