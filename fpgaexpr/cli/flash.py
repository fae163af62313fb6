"""`fpgaexpr flash`."""

from __future__ import annotations

from argparse import Namespace

from ..api.design import Design


def main(args: Namespace) -> None:
    print(f"Done: {Design.read(args.folder).flash(args.port, args.trust)}")
