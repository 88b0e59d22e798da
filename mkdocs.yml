site_name: jaxlik
site_description: Maximum-likelihood fitting on JAX
site_dir: build/site
theme: readthedocs

nav:
  - Tutorial: index.md
  - Fitting:
      - Models: models.md
      - Noise: noise.md
      - Data: data.md
      - Formulas: formulas.md
      - Geometry: geometry.md
      - Priors: priors.md
      - Batches: batches.md
      - Joint fits: joint.md
      - Scale: scale.md
  - After the fit:
      - Outcomes: outcomes.md
      - Uncertainty: uncertainty.md
      - Plots: plots.md
      - Saving: saving.md
      - scikit-learn: sklearn.md
  - Background:
      - Why these fits: why.md
      - Coming from other tools: coming-from.md
      - Limits: limits.md
      - Architecture: architecture.md
  - Measurements:
      - Benchmarks: benchmarks.md
      - Accuracy: accuracy.md
      - Calibration: calibration.md
  - Reference: reference.md

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            show_if_no_docstring: true
            filters: ["!^_"]
            members_order: source
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
