# `pre-commit install` runs the checks of `make lint` before each commit, with the project's own tools.
repos:
  - repo: local
    hooks:
      - id: format
        name: ruff's fixes and formatter
        entry: make --silent format
        language: system
        types_or: [python, pyi]
        pass_filenames: false
      - id: lint
        name: ruff, mypy and the contracts on imports
        entry: make --silent lint
        language: system
        types_or: [python, pyi, toml]
        pass_filenames: false
