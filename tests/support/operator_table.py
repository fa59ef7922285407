"""Run this file to write the tables of docs/operators.md from the importer."""

import re
import textwrap
from pathlib import Path

import onnx.defs

from tempra.importer.expansion import has_body
from tempra.importer.model import OPSETS
from tempra.importer.registry import OPERATORS
from tempra.importer.standard.quantized.gguf import FORMATS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
_GENERATED = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def current_page():
    schemas = {(x.domain, x.name) for x in onnx.defs.get_all_schemas()}
    groups = {"importers": [], "bodies": [], "missing": []}
    for domain, name in sorted(schemas):
        if not domain and name in OPERATORS:
            groups["importers"].append(name + _meanings(name))
        else:
            opset = 1 if domain.startswith("ai.onnx.preview") else OPSETS[-1]
            group = "bodies" if has_body(name, domain, opset) else "missing"
            groups[group].append(f"{domain}.{name}" if domain else name)
    others = sorted(name for name in OPERATORS if ("", name) not in schemas)
    groups["unofficial"] = [name for name in others if "." not in name]
    groups["microsoft"] = [name.removeprefix("com.microsoft.") for name in others if "." in name]
    groups["formats"] = [name.removeprefix("gguf:") for name in FORMATS]

    def listing(match):
        text = textwrap.fill(", ".join(groups[match[2]]) + ".", 100)
        return f"{match[1]}{text.replace('~', ' ')}\n{match[3]}"

    return _GENERATED.sub(listing, PAGE.read_text())


def _meanings(name):
    """The opsets from which the operator has an importer of its own, if there are several."""
    opsets = sorted({max(entry.since, OPSETS[0]) for entry in OPERATORS[name]})
    return f"~({',~'.join(map(str, opsets))})" if len(opsets) > 1 else ""


if __name__ == "__main__":
    PAGE.write_text(current_page())
