"""Cursor's CLI takes no allow-list, so the grant is only reported for it."""

from collections.abc import Sequence

from capwrap.harness.records import Launch, Menu, Reader, Setting


def build(argv: Sequence[str], menu: Menu, setting: Setting) -> Launch:
    note = (
        "cursor takes no tool list, so its tool grant is reporting-only. Files, programs and hosts stay bound"
    )
    return Launch(tuple(argv), notes=(note,))


def expressible(menu: Menu) -> Menu:
    return menu


def measure(argv: Sequence[str], read: Reader) -> None:
    return None
