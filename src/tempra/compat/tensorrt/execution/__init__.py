"""Execution: loading, inspecting, refitting and running an engine."""
