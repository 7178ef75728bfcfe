site_name: jmmse
site_description: Batched Bayesian minimum mean square error estimation in JAX
theme: readthedocs
exclude_docs: "*.py*"

nav:
  - index.md
  - guide.md
  - regression.md
  - series.md
  - nonlinear.md
  - training.md
  - theory.md
  - accuracy.md
  - performance.md
  - platforms.md
  - migrating.md
  - api.md
  - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/docstrings.py]
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
