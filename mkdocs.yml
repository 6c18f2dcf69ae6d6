site_name: embryodb
strict: true
use_directory_urls: false
exclude_docs: "*.py"
validation: {anchors: warn, omitted_files: warn}
theme: {name: material, font: false, features: [navigation.sections, content.code.copy]}
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
  - toc: {permalink: true}
extra_javascript: [https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js]
nav:
  - index.md
  - tutorial.md
  - How to:
      - how-to/import.md
      - how-to/images.md
      - how-to/references.md
      - how-to/segment.md
      - how-to/track.md
      - how-to/proofread.md
      - how-to/pool.md
      - how-to/register.md
      - how-to/anatomy.md
      - how-to/express.md
      - how-to/compare.md
      - how-to/map-scrna.md
      - how-to/query.md
      - how-to/python.md
      - how-to/view.md
      - how-to/figures.md
      - how-to/napari.md
      - how-to/run.md
      - how-to/maintain.md
  - Methods:
      - methods/segmentation.md
      - methods/tracking.md
      - methods/pooling.md
      - methods/registration.md
      - methods/published-registration.md
      - methods/expression.md
      - methods/comparison.md
      - methods/scrna.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/sql.md
      - reference/file-formats.md
      - reference/atlas-format.md
      - reference/reference-file.md
  - Benchmarks:
      - benchmarks/README.md
      - benchmarks/gaps.md
      - benchmarks/segmentation.md
      - benchmarks/tracking.md
      - benchmarks/pooling.md
      - benchmarks/registration.md
      - benchmarks/registration_methods.md
      - benchmarks/anatomy.md
      - benchmarks/expression.md
      - benchmarks/comparison.md
      - benchmarks/scrna.md
      - benchmarks/importing.md
      - benchmarks/formats.md
      - benchmarks/images.md
      - benchmarks/store.md
      - benchmarks/study.md
      - benchmarks/viewer.md
  - architecture.md
