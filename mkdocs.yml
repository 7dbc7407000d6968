# mkdocs serve shows the site, and mkdocs build --strict checks it.
site_name: warpedit
site_description: Teach a pretrained model something new, and keep what it knew.
site_dir: build/site
use_directory_urls: false
hooks: [.ci/site_hooks.py]
watch: [README.md, CHANGELOG.md, warpedit]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            # The named members serve the package itself.
            filters: ["!^_", "!^(of|space|copies|adopt_statistics)$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - Guides:
      - Add classes: guides/add-classes.md
      - Classify text: guides/text.md
      - A catalogue for each customer: guides/customers.md
      - Find, and answer "unknown": guides/find.md
      - Teach in a browser: guides/page.md
      - Export and ship: guides/ship.md
      - Fine-tune without forgetting: guides/finetune.md
      - Reproduce the papers: guides/papers.md
  - Reference:
      - Commands: reference/commands.md
      - Python API: reference/api.md
      - Input: reference/input.md
      - Models: reference/models.md
      - The WaRP transform: reference/transform.md
      - Recipes: reference/recipes.md
      - The workspace: reference/workspace.md
  - Explanation:
      - Methods: explanation/methods.md
      - Results: explanation/results.md
      - Development: explanation/development.md
  - Changelog: changelog.md
