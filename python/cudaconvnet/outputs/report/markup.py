"""HTML as a tree of elements, so that no name from a file or a data set can ever be read as markup."""

import base64
import io
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Content = Element | str
ABSENT = "\N{EN DASH}"


def tag(name: str, /, *contents: Content, kind: str = "", **attributes: str) -> Element:
    """`kind` is the attribute `class`."""
    element = Element(name, attributes | ({"class": kind} if kind else {}))
    for content in contents:
        if isinstance(content, Element):
            element.append(content)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + content
        else:
            element.text = (element.text or "") + content
    return element


def table(headings: Sequence[Content], rows: Iterable[Sequence[Content]], kind: str = "") -> Element:
    """A row's first cell is its heading. A `td` is taken as it is."""

    def cell(content: Content) -> Element:
        return content if isinstance(content, Element) and content.tag == "td" else tag("td", content)

    head = tag("tr", *(tag("th", heading, scope="col") for heading in headings))
    body = (tag("tr", tag("th", first, scope="row"), *map(cell, others)) for first, *others in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body), kind=kind), kind="scrolls")


def embedded(content: bytes, media_type: str, description: str, **attributes: str) -> Element:
    address = f"data:{media_type};base64,{base64.b64encode(content).decode()}"
    return tag("img", src=address, alt=description, **attributes)


def picture(pixels: NDArray[np.uint8], description: str, width: int) -> Element:
    """`pixels` is (height, width), or that by 3."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    kind = "pixels" if width >= pixels.shape[1] else ""  # shrunk without smoothing, it would be jagged
    return embedded(file.getvalue(), "image/png", description, width=str(width), kind=kind)


def document(root: Element) -> bytes:
    text = "<!DOCTYPE html>\n" + ElementTree.tostring(root, "unicode", method="html") + "\n"
    return text.encode(errors="replace")  # a path may hold bytes that are not text
