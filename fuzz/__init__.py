"""Fuzzing of flowmodel's own parsers, with atheris. See docs/architecture.md."""
