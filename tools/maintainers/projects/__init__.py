"""Runs other people's projects by their own entry points, and checks that cvops' kernels ran.

    python -m cvops.tools.maintainers.projects CLONE [CLONE ...] [--device cuda] [--keep FOLDER]
        [--model NAME]

A clone is recognised by the name of its folder, which is the one that `git clone` gives it. mmdet,
rfdetr and ultralytics run from their installed packages, so for these give just the name.

Each run has tiny generated data and random weights, and writes nothing in the clone. Nothing is
built or downloaded, so the project's Python requirements must be installed. docs/migrating.md lists
their versions. Projects whose versions conflict need a call each, from their own environments.

    recipes.py    each project's command, and the ops that it must reach
    datasets.py   the generated data, in the layouts that the projects read
"""
