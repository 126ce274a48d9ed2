site_name: netsim
site_description: Real torch training on a simulated network
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - benchmarks/reference.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            heading_level: 3
            members_order: source
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
not_in_nav: findings/*.md
nav:
  - index.md
  - tutorial.md
  - How to:
      - capture.md
      - own-model.md
      - hugging-face.md
      - own-algorithm.md
      - topologies.md
      - measurements.md
      - faults.md
      - runs.md
      - plots.md
      - sweeps.md
      - loss.md
      - planning.md
      - machines.md
      - sharing.md
      - real-runs.md
      - command-line.md
  - What is built in:
      - catalog.md
      - algorithms.md
      - diloco.md
      - compression.md
      - big-models.md
      - shortcuts.md
      - nesting.md
      - experts.md
      - inference.md
      - work-units.md
  - The model:
      - design.md
      - step-time.md
      - network.md
      - accuracy.md
      - performance.md
      - limits.md
  - findings.md
  - case-studies.md
  - reference.md
  - contributing.md
