site_name: jaxfit
use_directory_urls: false
theme:
  name: material
  font: false  # it would be fetched from another host
  features: [content.code.copy, navigation.footer, navigation.sections]
validation:
  nav:
    omitted_files: warn
  links:
    anchors: warn
plugins:
  - search
  # It runs the tutorials. They save their pictures beside themselves, so serve with --no-livereload.
  - markdown-exec:
      languages: [python, pycon]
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
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-fit.md
      - tutorials/spectrum.md
      - tutorials/plate.md
      - tutorials/kinetics.md
      - tutorials/impedance.md
      - tutorials/calibration.md
      - tutorials/lifetime.md
      - tutorials/events.md
      - tutorials/training.md
  - How to:
      - fitting.md
      - models.md
      - laboratory.md
      - intervals.md
      - results.md
      - migrating.md
      - command-line.md
      - scale.md
      - solvers.md
      - jax.md
      - linear.md
      - selection.md
      - timeseries.md
  - Reference:
      - reference/fitting.md
      - reference/solving.md
      - losses.md
      - reference/linear.md
      - reference/statistics.md
      - reference/plots.md
  - Explanation:
      - starts.md
      - accuracy.md
      - performance.md
      - architecture.md
      - gallery.md
