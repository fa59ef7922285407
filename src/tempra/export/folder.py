"""Writing an export into a folder, in place of an earlier one but never of the user's own work."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tempra.errors import EngineFileError, listed
from tempra.program.files import write_atomically

MANIFEST = ".tempra-export.json"  # the digests that each file had when it was written

Contents = Sequence[bytes | memoryview]


def write_folder(folder: Path, files: Mapping[str, Contents]) -> None:
    """Files that would not change are left alone, so that `make` does not build them again."""
    try:
        _write(folder, files)
    except OSError as error:
        raise EngineFileError(f"{error.filename}: cannot export: {error.strerror}") from error


def _write(folder: Path, files: Mapping[str, Contents]) -> None:
    recorded, wanted = _recorded(folder), {name: _digest(x) for name, x in files.items()}
    present = {x: _file_digest(folder / x) for x in wanted | recorded if (folder / x).exists()}
    ours = {name for name, x in present.items() if x in (wanted.get(name), *recorded.get(name, ()))}
    if foreign := sorted(present.keys() - ours):
        raise EngineFileError(
            f"{folder}: exporting would destroy {listed(foreign)}, which no export wrote like that",
            hint="move your own files away, or export to another folder",
        )
    folder.mkdir(parents=True, exist_ok=True)
    # While both digests are recorded, an export that was interrupted can be repeated.
    _record(folder, {x: [*filter(None, (present.get(x), wanted.get(x)))] for x in wanted | present})
    for name in present.keys() - wanted.keys():
        (folder / name).unlink()
    for name, contents in files.items():
        if present.get(name) != wanted[name]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, contents)
    _record(folder, {name: [digest] for name, digest in wanted.items()})


def _recorded(folder: Path) -> dict[str, list[str]]:
    """The digests of the files that an export wrote. Paths outside the folder are ignored."""
    with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
        entries = json.loads((folder / MANIFEST).read_bytes()).items()
        root = folder.resolve()
        return {name: [*x] for name, x in entries if (root / name).resolve().is_relative_to(root)}
    return {}


def _record(folder: Path, digests: Mapping[str, list[str]]) -> None:
    write_atomically(folder / MANIFEST, [json.dumps(digests, indent=1, sort_keys=True).encode()])


def _digest(contents: Contents) -> str:
    digest = hashlib.sha256()
    for piece in contents:
        digest.update(piece)
    return digest.hexdigest()


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
