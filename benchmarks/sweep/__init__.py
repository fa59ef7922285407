"""Single operators at real sizes, to find the next cliff before a user does."""

COMMANDS = {"operators": ("speed", "every family of operator beside a peer, the worst first")}
