site_name: jaxfit
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another host
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              returns_multiple_items: false
            docstring_section_style: list
            force_inspection: true  # for the constructors that `pytree_class` makes
            filters: ["!^_"]
            merge_init_into_class: true
            inherited_members: true
            signature_crossrefs: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
markdown_extensions:
  - pymdownx.superfences
nav:
  - index.md
  - Fitting curves:
      - fitting.md
      - starts.md
      - models.md
      - intervals.md
      - results.md
      - migrating.md
      - command-line.md
      - scale.md
  - Building blocks:
      - solvers.md
      - losses.md
      - jax.md
      - linear.md
      - selection.md
      - timeseries.md
      - gallery.md
  - About:
      - accuracy.md
      - performance.md
      - architecture.md
  - Reference:
      - reference/fitting.md
      - reference/solving.md
      - reference/linear.md
      - reference/statistics.md
      - reference/plots.md
