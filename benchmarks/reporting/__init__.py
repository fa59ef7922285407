"""Results as Markdown, JSON and charts."""

COMMANDS = {"chart": ("chart", "draw the speed-ups in the JSON files of `cpu` and `gpu`")}
