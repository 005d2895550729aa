site_name: scorejax
site_description: Score matching, log-density Hessians, SNORE restoration and Langevin sampling in JAX
theme:
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Quick start: index.md
  - Scores and Hessians: scores.md
  - Training score networks: training.md
  - Updating a posterior: updating.md
  - Simulators: simulators.md
  - Causal discovery: causal-discovery.md
  - Restoration: restoration.md
  - Blind deconvolution: blind-deconvolution.md
  - Stacks, CT and MRI: scans.md
  - Noise and scale: noise.md
  - The image prior: image-prior.md
  - NumPyro: numpyro.md
  - Files and priors: files.md
  - Transformations and devices: scale.md
  - Extending: extending.md
  - API reference: reference.md
  - Figures: figures.md
  - The papers: papers.md
  - Methods: methods.md
  - The saved format: format.md
  - Architecture: architecture.md
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
