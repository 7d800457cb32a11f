"""The closing report, made from what all of the program's processes have logged."""

from __future__ import annotations

import shutil
import sys
from ast import literal_eval
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

# A fact is the arguments of one call of `cvops._usage.record`: its kind, subject and details.
Fact = tuple[str, ...]

_REPORTED = "reported"  # the file of the facts that an earlier report has covered
_MOST_NAMES = 4


def update(log: str) -> None:
    """Reports on the run so far, if that has news. The program may go on."""
    facts, reported = _read(log, "*.log"), _read(log, _REPORTED)
    if _has_news(facts, reported):
        _print(facts, reported)
        with suppress(OSError):  # The program has ended meanwhile.
            Path(log, _REPORTED).write_text("".join(f"{fact!a}\n" for fact in facts))


def close(log: str) -> None:
    """Reports on the whole run, unless that has been done, and removes its log."""
    if not Path(log).is_dir():
        return
    facts, reported = _read(log, "*.log"), _read(log, _REPORTED)
    shutil.rmtree(log, ignore_errors=True)
    if not reported or _has_news(facts, reported):
        _print(facts, reported)


def lines(facts: Collection[Fact]) -> Iterator[str]:
    """One line if all is well, and one more for each thing that the user may want to mend."""

    def of_kind(kind: str) -> list[Fact]:
        return sorted(fact[1:] for fact in facts if fact[0] == kind)

    if ran := _grouped(of_kind("ran")):
        yield "; ".join(f"{', '.join(ops)} ran on the {name} backend" for (name,), ops in ran)
    elif served := sorted({subject for subject, *_ in of_kind("applied")}):
        yield f"no op ran, though cvops served {_some(served)}"
    elif not of_kind("failed"):
        yield "no op ran"
        for (python,) in of_kind("unhooked"):
            yield f"{python} got no hooks, because cvops is not installed in its environment"
    for (reason,), ops in _grouped(of_kind("fell")):
        yield f"{', '.join(ops)} fell to the python backend, because {reason}"
    for (adapter, reason), subjects in _grouped(of_kind("declined")):
        yield f"the {adapter} hook declined {_some(subjects)}: {reason}"
    if not of_kind("failed"):  # So the program has caught the error, and may have gone on.
        for (adapter, reason), functions in _grouped(of_kind("lacking")):
            when = f" when {reason}" if reason else ""
            yield f"the {adapter} hook has no kernel behind {_some(functions)}{when}"
    for (cause, cure), programs in _grouped(of_kind("failed")):
        yield f"{_some(programs)} failed because {cause}.\n       {cure}"


def _grouped(facts: Iterable[Fact]) -> list[tuple[Fact, list[str]]]:
    """Gathers the subjects that have the same details."""
    groups: dict[Fact, list[str]] = {}
    for subject, *details in facts:
        groups.setdefault(tuple(details), []).append(subject)
    return sorted(groups.items())


def _some(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _has_news(facts: set[Fact], reported: set[Fact]) -> bool:
    return any(fact[0] not in ("applied", "unhooked") for fact in facts - reported)


def _read(log: str, pattern: str) -> set[Fact]:
    facts: set[Fact] = set()
    with suppress(OSError):  # The program may have emptied the temporary folder.
        for file in Path(log).glob(pattern):
            for line in file.read_text().splitlines():
                with suppress(SyntaxError):  # The line was cut short, as by a full disk.
                    facts.add(literal_eval(line))
    return facts


def _print(facts: set[Fact], reported: set[Fact]) -> None:
    """What ran is told in full each time, but a failure only once."""
    facts = facts - {fact for fact in reported if fact[0] == "failed"}
    text = "".join(f"cvops: {line}\n" for line in lines(facts))
    # Output goes first, in case both streams are one file. Either may be closed.
    for stream, addition in (sys.__stdout__, ""), (sys.__stderr__, text):
        if stream:
            with suppress(OSError, ValueError):
                stream.write(addition)
                stream.flush()
