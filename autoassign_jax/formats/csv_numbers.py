"""Numbers as spreadsheets save them, with a decimal comma or with their thousands set apart."""

import re
from collections.abc import Iterable

from autoassign_jax.errors import InputError

_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'\s]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'\s]\d{3})+(,\d*)?"),
}
"""A number with its thousands set apart, by its decimal mark."""
_LAST_MARK = re.compile(r"[-+]?[\d.,'\s]*([.,])\d+")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """That of the first number that shows it. 12,5 does, but 1,234 could be a thousand and more."""
    for cell in cells:
        match = _LAST_MARK.fullmatch(cell)
        if match and not _GROUPED["." if match[1] == "," else ","].fullmatch(cell):
            return match[1]
    return None


def plain_number(cell: str, mark: str | None) -> str:
    """A cell with a decimal point, and with no separator of thousands."""
    if mark is None or cell.isdigit():
        return cell
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^-\d{mark}]", "", cell)
    elif mark == "," and "." in cell:
        raise InputError(f"{cell!r} has a point, where other numbers have decimal commas. Use one of them.")
    return cell.replace(mark, ".")
