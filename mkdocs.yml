site_name: streamhash
site_description: Learn from data too big for memory by turning rows into short binary codes
use_directory_urls: false # so that the built pages can also be opened as files
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [examples, streamhash]

nav:
  - Home: index.md
  - tutorial.md
  - data.md
  - estimators.md
  - evaluation.md
  - changes.md
  - search.md
  - running.md
  - recipes.md
  - benchmarks.md
  - Reference: [reference.md] # the hook adds a page for each name that this one lists
  - store.md
  - changelog.md # the hook makes it of CHANGELOG.md
  - contributing.md
not_in_nav: |
  /examples/
  /benchmarks/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # web fonts would be fetched from the network
  features: [content.code.copy, navigation.footer, navigation.indexes, search.highlight]

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 1
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
