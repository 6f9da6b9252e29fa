# The hooks use the tools that `make lint` installs, so they are the versions that CI runs.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^lightning_gradguard/
        pass_filenames: false
      - id: import-order
        name: import order
        entry: .venv/bin/lint-imports
        language: system
        files: ^lightning_gradguard/
        pass_filenames: false
