site_name: rdmacm
site_dir: build/docs
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false

nav:
  - index.md
  - Using:
      - using/tutorial.md
      - using/api.md
      - using/transfers.md
      - using/rails.md
      - using/agent.md
      - using/tensors.md
      - using/streams.md
      - using/dask.md
      - using/torch.md
      - using/testing.md
      - using/speed.md
      - using/cmid.md
      - using/verbs.md
      - using/librdmacm.md
  - Operating:
      - operating/configuration.md
      - operating/security.md
      - operating/paths.md
      - operating/cli.md
      - operating/devices.md
      - operating/limits.md
      - operating/iwarp.md
      - operating/roce.md
      - operating/infiniband.md
      - operating/shm.md
      - operating/traces.md
  - Extending:
      - extending/plugins.md
      - extending/engines.md
      - extending/testing.md
  - Internals:
      - internals/contributing.md
      - internals/architecture.md
      - internals/handshake.md
      - internals/protocol.md
      - internals/ib-cm.md
      - internals/loss-recovery.md
      - internals/lab.md
  - Reference:
      - reference/core.md
      - reference/aio.md
      - reference/tensors.md
      - reference/verbs.md
      - reference/integrations.md
      - reference/testing.md
      - reference/plugins.md
      - reference/transports.md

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
          paths: [., plugins/ib, plugins/iwarp, plugins/roce, plugins/shm]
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
