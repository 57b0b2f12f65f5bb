"""Self-contained HTML pages. Everything in them is escaped, and nothing is fetched or run."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from rootleaf.console import printable
from rootleaf.files import replacing


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def picture_uri(image: Image.Image, kind: str = "png") -> str:
    stream = io.BytesIO()
    image.save(stream, kind, quality=88)
    return data_uri(stream.getvalue(), kind)


def write_page(path: Path, template: str, **content: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda share, places=1: f"{share:.{places}%}"
    environment.filters["thousands"] = "{:,}".format
    with replacing(path) as scratch:
        page = environment.get_template(template).render(content)
        scratch.write_text(printable(page), encoding="utf-8")
