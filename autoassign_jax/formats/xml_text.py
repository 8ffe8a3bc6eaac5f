"""Parsing XML safely, whatever the letter case and the namespaces of its tags."""

import io
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from autoassign_jax.data.limits import MAX_NESTING
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError
from autoassign_jax.formats.text import read_text


def read_xml(file: Path, limit: int, problems: Problems) -> Element:
    """The root element, with tags and attribute names in lower case, and tags without namespaces."""
    # As text, because Python's parser reads no multi-byte encoding such as GBK, and trusts a stale one.
    text = read_text(file, limit, problems).lstrip()
    depth = 0
    try:
        for event, element in iterparse(io.StringIO(text), events=("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > MAX_NESTING:
                raise InputError(f"It is nested deeper than the limit of {MAX_NESTING} levels.")
            if event == "end":
                element.tag = element.tag.rpartition("}")[2].lower()
                element.attrib = {key.lower(): value for key, value in element.items()}
    except DefusedXmlException:
        raise InputError(
            "It declares XML entities, which are never expanded. Write their text out."
        ) from None
    except (ParseError, UnicodeError) as error:
        raise InputError(f"It is not valid XML ({error}). Correct it, or export it again.") from None
    return element


def text_at(element: Element, path: str) -> str:
    """The text of the first element at `path`, stripped. Empty if there is none."""
    return (element.findtext(path) or "").strip()
