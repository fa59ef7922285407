"""How long a model takes to build."""

COMMANDS = {
    "builds": ("times", "cold and cached builds of stock exports, with no profile"),
}
