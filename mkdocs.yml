site_name: keras_varlen
site_description: Variable-length sequences for Keras
strict: true
use_directory_urls: false # So that the site also works from disk
exclude_docs: "*.py"
hooks: [docs/tutorials.py]
validation: { anchors: warn, omitted_files: warn, unrecognized_links: warn }

theme:
  name: material
  font: false
  features: [navigation.sections, toc.integrate, content.code.copy]
extra_css: [wide.css]
markdown_extensions: [admonition, pymdownx.superfences, tables, { toc: { permalink: true } }]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference.py]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 100
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false }

nav:
  - Overview: index.md
  - contract.md
  - glossary.md
  - Guides:
      - guide.md
      - engines.md
      - layers.md
      - losses.md
      - convert.md
      - behaviour.md
      - skipping.md
      - pretrained.md
      - inputs.md
      - data.md
      - distribution.md
      - labelling.md
      - decoding.md
      - serving.md
      - extending.md
      - migrating.md
  - Tutorials:
      - tutorials/1_padding_and_masks.md
      - tutorials/2_cells_and_streaming.md
      - tutorials/3_fast_tagging.md
      - tutorials/4_spelling_to_sound.md
      - tutorials/5_serving.md
      - tutorials/6_transformer.md
      - tutorials/7_pretrained.md
      - tutorials/8_long_series.md
  - Reference:
      - api/functions.md
      - api/layers.md
      - api/cells.md
      - api/data.md
      - api/decoding.md
      - api/training.md
  - Project:
      - performance.md
      - limits.md
      - compatibility.md
      - architecture.md
