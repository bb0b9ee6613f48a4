# `make docs` builds this with Zensical, from the copy of the pages that tools/stage_docs.py makes.
site_name: instep
site_description: Data-parallel PyTorch training that gives the same result on any number of ranks, or says why not
docs_dir: site/pages
site_dir: site/html
strict: true

theme:
  font: false  # the default comes from another host
  icon:
    logo: lucide/footprints
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.top
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: lucide/sun, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: lucide/moon, name: Switch to light mode}

extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight:
      pygments_lang_class: true  # for site.css
  - pymdownx.superfences
  - toc:
      permalink: true
      # As on GitHub, so that a link to a heading works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # read the source, and never import torch
            docstring_style: google
            docstring_section_style: list
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            heading_level: 3

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Concepts:
      - Parts (microbatches): concepts/parts.md
      - Gradient sync: concepts/gradient-sync.md
      - Reproducibility: concepts/reproducibility.md
      - Sharp edges: concepts/sharp-edges.md
      - Guarantees and limits: concepts/guarantees.md
  - How to write the loop:
      - Fine-tuning: how-to/finetune.md
      - Metrics: how-to/metrics.md
      - Several models: how-to/several-models.md
      - Contrastive losses: how-to/contrastive.md
      - State in a loss: how-to/state-in-a-loss.md
      - Other losses: how-to/other-losses.md
      - Mixup: how-to/mixup.md
      - BatchNorm: how-to/batch-norm.md
      - Streams and samplers: how-to/streams.md
      - Custom loops: how-to/custom-loops.md
      - Lightning: how-to/lightning.md
  - How to run a job:
      - Launching: how-to/launching.md
      - Checkpoints: how-to/checkpoints.md
      - Object storage: how-to/object-storage.md
      - Pre-emption: how-to/preemption.md
      - Surviving a dead rank: how-to/surviving.md
      - Out of memory: how-to/memory.md
      - Making a job faster: how-to/speed.md
  - Coming from DDP:
      - Moving from DDP: how-to/migration.md
      - Checking a DDP script: how-to/checker.md
  - Reference:
      - API: reference/api.md
      - Errors: reference/errors.md
      - Command line: reference/command-line.md
      - Environment variables: reference/environment.md
      - The checker's findings: reference/checker.md
      - Accelerators: accelerators.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Examples: examples/index.md
      - Changelog: changelog.md
