"""Print the oldest version that pyproject.toml allows of each package that users install."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = (project["optional-dependencies"][name] for name in ("cuda", "serve"))
for requirement in sum(extras, project["dependencies"]):
    name, floor = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    sys.stdout.write(f"{name}=={floor}\n")
