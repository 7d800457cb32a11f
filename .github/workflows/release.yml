# Builds the wheels, tests each on a real machine of its kind, and drafts a GitHub release for a tag.
# It uploads nothing to a package index.
#
# GitHub's standard runners have no GPU. To test CUDA, set the repository variable CUDA_RUNNERS to a
# JSON list of the labels of Linux runners that have one, such as ["gpu-x86-64", "gpu-arm64"].
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, platform: linux-x86_64 }
          - { runner: ubuntu-24.04-arm, platform: linux-aarch64 } # On Arm, this one has CUDA too.
          - { runner: ubuntu-24.04, platform: windows }
          - { runner: ubuntu-24.04, platform: macos }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/wheels ${{ matrix.platform }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.platform }}
          path: dist/*.whl
      - if: matrix.platform == 'linux-x86_64'
        uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  check-every-wheel:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.14t", "3.15"]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with: { pattern: wheels-*, merge-multiple: true, path: dist }
      - run: pip install torch numpy && pip install --no-index --find-links dist cvops
      - run: cvops info && cvops check --device cpu && cvops bench --quick --device cpu

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        source: [wheel, git]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with: { merge-multiple: true, path: dist }
      - if: matrix.source == 'wheel'
        run: pip install --no-index --no-deps --find-links dist cvops
      - if: matrix.source == 'git'
        run: pip install --no-deps "git+$(python -c 'import pathlib; print(pathlib.Path.cwd().as_uri())')"
      # pip keeps the installed cvops, and adds what its tests need.
      - run: pip install "cvops[test]"
      # GitHub's Macs list an MPS device that cannot allocate memory.
      - run: cvops check --device cpu && pytest -n auto -k "not mps"

  test-cuda:
    needs: build
    if: vars.CUDA_RUNNERS
    strategy:
      fail-fast: false
      matrix:
        runner: ${{ fromJSON(vars.CUDA_RUNNERS) }}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with: { pattern: wheels-linux-*, merge-multiple: true, path: dist }
      - run: |
          python -m venv --clear .venv && source .venv/bin/activate
          pip install --no-index --no-deps --find-links dist cvops
          pip install "cvops[test]"
          cvops check --device cuda
          pytest -n auto --slow -k cuda

  draft-release:
    needs: [check-every-wheel, test, test-cuda]
    if: github.ref_type == 'tag' && !failure() && !cancelled()
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: { merge-multiple: true, path: dist }
      - run: gh release create "$GITHUB_REF_NAME" --draft --repo "$GITHUB_REPOSITORY" dist/*
        env:
          GH_TOKEN: ${{ github.token }}
