site_name: sparseconv
site_description: Fast sparse convolution for PyTorch, on GPUs and CPUs
site_dir: build/site
use_directory_urls: false  # so that it can be read from disk, where all but the search works
hooks: [scripts/manual.py]
watch: [README.md, CHANGELOG.md, sparseconv]
extra_css: [manual.css]

nav:
  - Start:
      - Overview: index.md
      - install.md
      - Tutorial: tutorial.md
      - changelog.md
  - Networks:
      - concepts.md
      - tensors.md
      - layers.md
      - blocks.md
      - optimising.md
      - pytorch.md
      - deployment.md
      - blas.md
  - Existing code:
      - spconv.md
      - minkowski.md
  - Scans:
      - segmentation.md
      - files.md
  - Reference:
      - reference/sparseconv.md
      - reference/nn.md
      - reference/models.md
      - reference/blas.md
      - reference/io.md
      - reference/datasets.md
      - reference/segmentation.md
  - Project:
      - benchmarks.md
      - contributing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the pages fetch nothing from elsewhere
  icon: {logo: material/cube-scan}
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey, accent: indigo}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey, accent: indigo}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            filters: ["!^_", "^__getitem__$", "!^(extra_repr|reset_parameters)$"]
            heading_level: 2
            inherited_members: true
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
