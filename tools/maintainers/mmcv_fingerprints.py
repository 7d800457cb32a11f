"""Adds versions of mmcv to those that its adapter recognises.

    python -m cvops.tools.maintainers.mmcv_fingerprints CLONE/mmcv/ops [...]

It names each part that is new. Read what changed in those parts before you commit the result.
"""

from __future__ import annotations

import argparse
import textwrap
from pathlib import Path

from cvops.compat._adapters.libraries.mmcv import known, ops
from cvops.compat._fingerprint import fingerprint_if_defined


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="the folder mmcv/ops of a version")
    digests = set(known.KNOWN)
    for folder in parser.parse_args().folders:
        for path in sorted(folder.glob("*.py")):
            for name, definitions in ops.parts(path.stem).items():
                digest = fingerprint_if_defined(path, definitions)
                if digest and digest not in digests:
                    print(f"{path}: {name}")
                    digests.add(digest)
    target = Path(known.__file__)
    before, _, after = target.read_text().rsplit('"""', 2)
    lines = textwrap.fill(" ".join(sorted(digests)), 100)
    target.write_text(f'{before}"""\n{lines}\n"""{after}')


if __name__ == "__main__":
    main()
