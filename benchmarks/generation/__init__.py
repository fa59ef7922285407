"""Decoders: the time for each token through `tempra.generate`, beside the peers."""

COMMANDS = {"generation": ("command", "text generation and speech recognition, token by token")}
