"""Shows whether two builds have the same machine code, as they should after a mere renaming.

    python tools/maintainers/same_code.py OLD NEW

OLD and NEW are folders of object files, such as two checkouts' build/native. Each function is
disassembled, by objdump and for the GPU by cuobjdump, and compared without its name or its file.
"""

from __future__ import annotations

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path


def _output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _functions(path: Path) -> Iterator[tuple[str, str]]:
    """Yields the name and the instructions of each function in an object file."""
    listing = _output_of("objdump", "--disassemble", "--no-addresses", "--no-show-raw-insn", path)
    for name, body in re.findall(r"^<(\S+)>:\n((?:\t.*\n)+)", listing, re.MULTILINE):
        # Symbols have been renamed, and the distances to them follow the order of the functions.
        yield name, re.sub(r"(?<=call).*|#.*|<[^+>]*|-?0x\w+(?=\(%rip)", "", body)
    if ".nv_fatbin" in _output_of("objdump", "--section-headers", path):
        for function in _output_of("cuobjdump", "--dump-sass", path).split("Function : ")[1:]:
            yield function.split()[0], "".join(re.findall(r"/\* (0x[0-9a-f]{16}) \*/", function))


def main(old: str, new: str) -> int:
    names: dict[str, str] = {}
    builds: list[Counter[str]] = []
    for folder in old, new:
        builds.append(Counter())
        for path in sorted(Path(folder).rglob("*.o")):
            for name, body in _functions(path):
                names[body] = f"{path.relative_to(folder)}: {name}"
                builds[-1][body] += 1
    before, after = builds
    for label, unmatched in ("only in OLD", before - after), ("only in NEW", after - before):
        for body in unmatched:
            print(f"{label}: {names[body]}")
    print(f"{(before & after).total()} of {after.total()} functions are unchanged")
    return int(before != after or not after)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
