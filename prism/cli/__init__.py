"""The `prism` command.

Each public module here, `main` apart, is one command and defines a Typer `app`. `prism --help`
imports them all, so they import anything heavy, NumPy included, inside their functions.
"""
