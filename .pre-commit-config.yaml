# The tools are those that `make install` puts in .venv, so their versions are CI's.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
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
        files: ^(capc/|pyproject\.toml$)
        pass_filenames: false
      - id: imports
        name: import rules
        entry: .venv/bin/lint-imports --no-cache --no-logo
        language: system
        files: ^(capc/|pyproject\.toml$)
        pass_filenames: false
      - id: party-files
        name: a party's key or ledger must stay out of git
        entry: Take these files out of the commit.
        language: fail
        files: (^|/)identity\.pem|\.sqlite(-wal|-shm)?$
        exclude: ^tests/
