"""Print the oldest version that pyproject.toml allows of each package that users install.

The tests' own tools follow, at any version. The extras `ray` and `generate` are left out, since
their packages ask for newer releases of these.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["cuda"], *extras["serve"]):
    name, floor = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    sys.stdout.write(f"{name}=={floor}\n")
sys.stdout.writelines(f"{tool}\n" for tool in extras["test"] if not tool.startswith("tempra"))
sys.stdout.write("tritonclient==2.60.*\n")  # Later ones refuse the oldest grpcio.
