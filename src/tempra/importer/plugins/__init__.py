"""Nodes that a plugin gives their meaning."""
