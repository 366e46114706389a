# The manual's site, for Zensical. `make docs` copies its pages to docs_dir, and builds it.
site_name: trainshed
docs_dir: .build/manual
site_dir: .build/site
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]
plugins: [search]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Start:
      - Overview: README.md
      - docs/tutorial.md
      - docs/troubleshooting.md
  - Guides:
      - docs/scripts.md
      - docs/migrating.md
      - docs/hosts.md
      - docs/checkpoints.md
      - docs/auto-resume.md
      - docs/rehearsal.md
      - docs/image.md
      - docs/account.md
      - docs/sagemaker.md
      - docs/gpus.md
      - docs/experiments.md
      - docs/reports.md
      - docs/goodput.md
      - docs/secrets.md
      - docs/serving.md
  - Built-in models:
      - docs/llm.md
      - docs/glue.md
      - docs/fairseq.md
      - docs/albert.md
      - docs/faster-rcnn.md
      - docs/layoutlm.md
      - docs/selftest.md
  - Reference:
      - docs/commands.md
      - docs/job-files.md
      - docs/settings.md
      - docs/options.md
      - docs/python.md
      - docs/outcomes.md
      - docs/record.md
      - docs/environment.md
      - docs/checkpoint-store.md
  - Evidence:
      - docs/performance.md
      - docs/tested.md
      - docs/published-scripts.md
      - docs/model-families.md
  - The project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/new-model.md
