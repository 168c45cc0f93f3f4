"""Reads report.html as a browser and a reader would: by its tags, and a chart by its axes."""

import base64
import io
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

import numpy as np
from PIL import Image

VOID = {"meta", "link", "img"}


@dataclass
class Node:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    def all(self, tag=None, **wanted):
        """`data_step="1"` asks for that attribute, and `class_="line"` for a class that starts so."""
        wanted = {name.strip("_").replace("_", "-"): value for name, value in wanted.items()}
        return [
            node
            for node in self._descendants()
            if tag in (None, node.tag)
            and all(
                node.attributes.get(name, "").startswith(value)
                if name == "class"
                else node.attributes.get(name) == value
                for name, value in wanted.items()
            )
        ]

    def one(self, tag=None, **wanted):
        (node,) = self.all(tag, **wanted)
        return node

    @property
    def verbatim(self):
        return "".join(child if isinstance(child, str) else child.verbatim for child in self.children)

    @property
    def text(self):
        return " ".join(self.verbatim.split())

    def _descendants(self):
        for child in self.children:
            if isinstance(child, Node):
                yield child
                yield from child._descendants()


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("", {})]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(node := Node(tag, dict(attributes)))
        if tag not in VOID:
            self.open.append(node)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def read(folder):
    parser = _Parser()
    parser.feed((folder / "report.html").read_text("utf-8"))
    (page,) = parser.open
    return page


def charts(page):
    return [figure.attributes["data-chart"] for figure in page.all("figure", class_="card")]


def plotted(page, name, line="line c0"):
    """The steps and values of a line, read off the labels of the axes. Good to a thousandth of their lengths."""
    figure = page.one(data_chart=name)
    svg = figure.all("svg")[-1]
    is_log = "log scale" in figure.one("h3").text
    x, y = _points(svg.one("g", class_=line)).T
    across = [(float(text.attributes["x"]), _value(text)) for text in _labels(svg, "xtick")]
    up = [(_points(tick)[0, 1], _value(tick.one("text"))) for tick in svg.all("g", class_="ytick")]
    values = _along(y, [(place, np.log(value)) for place, value in up] if is_log else up)
    return _along(x, across), np.exp(values) if is_log else values


def images(node):
    return [Image.open(io.BytesIO(base64.b64decode(img.attributes["src"].split(",")[1]))) for img in node.all("img")]


def _labels(svg, axis):
    return [tick.one("text") for tick in svg.all("g", class_=axis)]


def _points(group):
    path = next(path for path in group.all("path") if "id" not in path.attributes)
    return np.array(re.findall(r"-?[0-9.]+", path.attributes["d"]), float).reshape(-1, 2)


def _value(label):
    return float(label.text.replace("k", "e3").replace("M", "e6"))


def _along(places, ticks):
    return np.polyval(np.polyfit(*zip(*ticks, strict=True), 1), places)
