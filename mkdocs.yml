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
