"""Interfaces that other projects defined, over Tempra's public API."""
