# The hooks run the tools of the "lint" extra, so they agree with .ci/run.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        types_or: [python, pyi]
      - id: ty
        name: ty check
        entry: ty check
        language: system
        files: ^scorejax/
        pass_filenames: false
