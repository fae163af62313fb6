"""The statements of an `.fx` file, before any name is looked up."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from .source import Source
from .syntax import Parser, Term, trampoline

NEWEST_FORMAT = 1

# The settings that each declaration takes.
_SETTINGS = {
    "input": {"low", "high", "scale", "zero", "label", "of"},
    "state": {"low", "high", "next", "initial", "label", "of", "into"},
    "output": {"scale", "zero", "label", "into"},
    "scan": {"order"},
    "layer": {"kind", "line"},
    "table": set(),
}
# The choices for each line of the header, with the default first.
_HEADER = {
    "syntax": ("plain", "scalar"),
    "number": ("real", "float32", "float64", "float80", "float128"),
}


@dataclass(frozen=True)
class Declaration:
    """A statement of the form `keyword name[sizes] key=value ...`, such as an input."""

    keyword: str
    name: Term
    sizes: tuple[Term, ...] = ()
    settings: dict[str, Term] = field(default_factory=dict)  # a table's numbers are its `data`


@dataclass(frozen=True)
class Formula:
    """An indexed formula, `name[ranges] = value`. `parts` holds its `where` clauses by name."""

    name: Term
    ranges: tuple[Term, ...]
    value: Term
    parts: dict[str, Term]


@dataclass(frozen=True, slots=True)
class ScalarFormula:
    """A scalar formula, whose right-hand side is left as a span of the text."""

    name: Term
    start: int
    end: int


Statement = Declaration | Formula | ScalarFormula


class Statements(Parser):
    """Parses a whole file on construction, into its `header` and the statements `found`."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.header = {key: choices[0] for key, choices in _HEADER.items()}
        self.found: list[Statement] = []
        self.skip_newlines()
        while self.kind != "end":
            self._statement(self.expect_kind("name", "a formula or a declaration"))
            self._end_line()

    def _end_line(self) -> None:
        """Require the end of a line, and skip any blank lines after it."""
        if self.kind != "end":
            self.expect_kind("newline", "an operator or the end of the line")
        self.skip_newlines()

    def _statement(self, first: Term) -> None:
        """Parse the statement that starts with the word `first`, and record it.

        A keyword is one only where no formula could start with it, so no name is reserved.
        """
        word = first.text
        if word == "end" and self.kind in ("newline", "end"):
            self.found.append(Declaration(word, first))
        elif self.kind not in ("name", "number", "string"):
            self.found.append(self._formula(first))
        elif word == "where" and self.found and isinstance(self.found[-1], Formula):
            name, parts = self.expect_kind("name"), self.found[-1].parts
            if name.text in parts:
                raise self.source.error(name.at, f"{name.text!r} is already defined")
            self.expect("=")
            parts[name.text] = self.expression()
        elif word in _SETTINGS:
            self.found.append(self._declaration(word))
            while self.accept(","):
                self.found.append(self._declaration(word))
        elif word == "format" or word in _HEADER:
            self._header(first)
        else:
            raise self.unexpected(f"'=' after {word!r}")

    def _header(self, key: Term) -> None:
        """Parse the value of the header line that starts with `key`."""
        if self.found:
            raise self.source.error(key.at, f"{key.text!r} belongs at the top of the file")
        if key.text != "format":
            if self.text not in _HEADER[key.text]:
                raise self.unexpected(" or ".join(_HEADER[key.text]))
            self.header[key.text] = self.take().text
        elif not self.accept(str(NEWEST_FORMAT)):
            message = f"this release reads format {NEWEST_FORMAT}, not {self.text[:20]!a}"
            raise self.source.error(self.at, message, "upgrade fpgaexpr")

    def _formula(self, name: Term) -> Formula | ScalarFormula:
        """Parse the rest of a formula. The right side of a scalar one is skipped, not parsed."""
        if self.header["syntax"] == "scalar":
            start = self.at + 1
            self.expect("=")
            end = self.source.text.find("\n", start)
            end = len(self.source.text) if end < 0 else end
            self.seek(end)
            return ScalarFormula(name, start, end)
        ranges = self._brackets()
        self.expect("=")
        self.skip_newlines()
        return Formula(name, ranges, self.expression(), {})

    def _brackets(self) -> tuple[Term, ...]:
        """Parse a list in square brackets, if one comes next."""
        if not self.accept("["):
            return ()
        items = trampoline(self._comma_list())
        self.expect("]")
        return items

    def _declaration(self, keyword: str) -> Declaration:
        """Parse the name, the sizes and the settings that follow a keyword."""
        name = self._string() if self.kind == "string" and keyword == "layer" else None
        found = Declaration(keyword, name or self.expect_kind("name"), self._brackets())
        if keyword == "table":
            found.settings["data"] = self.expect_kind("numbers", "numbers between '{' and '}'")
        while self.kind == "name":
            if self.text not in _SETTINGS[keyword] - found.settings.keys():
                left = sorted(_SETTINGS[keyword] - found.settings.keys())
                raise self.unexpected(" or ".join([*left, "the end of the line"]))
            key = self.take().text
            self.expect("=")
            is_text = key in ("label", "kind", "line")
            found.settings[key] = self._string() if is_text else self.expression()
        return found

    def _string(self) -> Term:
        """Parse a string in double quotes, with JSON's escapes."""
        token = self.expect_kind("string", "text in double quotes")
        try:
            return Term("string", json.loads(token.text), token.at)
        except json.JSONDecodeError as error:
            raise self.source.error(token.at + error.pos, "this is not a JSON string") from error
