"""The runtime that a board runs: its C sources, and compiling them. docs/runner.md describes it."""
