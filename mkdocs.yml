site_name: rdmacm
site_dir: build/docs
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., plugins/ib, plugins/iwarp, plugins/roce]
          options:
            docstring_style: null
            extensions: [griffe_inherited_docstrings]
            filters: ["!^_", "!^test_", "!^model_config$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
