# `python -m mkdocs build --strict` writes the manual to site/. See docs/guides/manual.md.
site_name: cvops
site_description: Fast, exact computer-vision operators for PyTorch, on any device
use_directory_urls: false # so that the pages also open from the file system

nav:
  - Start:
      - index.md
      - install.md
      - Changelog: source/CHANGELOG.md
  - Guides:
      - Run someone's repository: migrating.md
      - Will it run?: scan.md
      - Move from mmcv: mmcv.md
      - Move from spconv: guides/spconv.md
      - Move from MinkowskiEngine: guides/minkowski.md
      - Move from torchvision: torchvision.md
      - Use the ops in your own model: guides/own-model.md
      - Deploy a model: exporting.md
      - Add an op: adding-an-op.md
      - Add a backend: adding-a-backend.md
      - Add an adapter: adding-an-adapter.md
      - Work on the manual: guides/manual.md
      - Test as another GPU: guides/other-gpus.md
      - Build and test the wheels: guides/releasing.md
  - Operators:
      - reference/ops.md
      - attention.md
      - convolution.md
      - roi.md
      - filters.md
      - losses-and-shifts.md
      - boxes.md
      - polygons.md
      - points.md
      - segments.md
      - sparse.md
      - driving.md
  - How it works:
      - promises.md
      - backends.md
      - c-interface.md
      - reference/nodes.md
  - Benchmarks:
      - benchmarks.md
      - benchmarks/tables.md
      - benchmarks/neighbours.md
      - benchmarks/arm.md
  - API reference: # hooks.py appends a page for each family and module
      - All names: reference/index.md
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site loads nothing from the network.
  features: [navigation.tabs, navigation.footer, content.code.copy, toc.follow]
  palette:
    primary: blue grey
    accent: indigo
extra_css: [theme/extra.css]

markdown_extensions:
  - admonition
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # These anchors are the same as a forge's, so one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

hooks: [tools/maintainers/manual/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [cvops.tools.maintainers.manual.docstrings]
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 88
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_symbol_type_heading: true
