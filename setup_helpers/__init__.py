"""What setup.py needs to find the compilers and run them. None of it is installed.

pyproject.toml names this package as the build backend. It is setuptools' backend, except that it
first has the installer fetch the compilers that the machine lacks.
"""

from __future__ import annotations

from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from setup_helpers import cuda, cxx

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*cxx.requirements(), *cuda.requirements()]


get_requires_for_build_editable = get_requires_for_build_wheel
