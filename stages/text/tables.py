"""The word lists in tables.toml."""

import tomllib
from importlib.resources import files

_TABLES: dict[str, dict[str, str]] = tomllib.loads(files("stages.text").joinpath("tables.toml").read_text("utf-8"))


def table(name: str) -> dict[str, str]:
    """The spoken form of each written form."""
    return {form: spoken for forms, spoken in _TABLES[name].items() for form in forms.split()}


def alternatives(name: str) -> str:
    """A pattern for any word of a list."""
    return "(?:" + "|".join(_TABLES["patterns"][name].split()) + ")"
