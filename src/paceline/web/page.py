"""Builds the page as one document, so that the server's page and a saved report are one thing.

Each script is a JavaScript module, carried in an import map. There is no build step.
"""

import json
from base64 import b64encode
from functools import cache
from hashlib import sha256
from pathlib import Path

_HERE = Path(__file__).parent
_CHARTS = _HERE / "vendor" / "uplot"
_FOR_THE_CHAT = (
    _HERE / "vendor" / "markdown-it" / "markdown-it.umd.min.js",
    _HERE / "vendor" / "highlight.js" / "highlight.min.js",
)
_START = 'import "paceline/main.js";'


def page(contents: str, chat: bool = False) -> str:
    """`contents` is the JSON that `main.js` reads to learn what to show.

    Only a page with a `chat` carries the libraries for Markdown and code.
    """
    data = contents.replace("<", "\\u003c")  # so that no id can close the element
    return f"""{_head(chat)}
<body>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="contents">{data}</script>
</body>
</html>
"""


@cache
def _head(chat: bool) -> str:
    scripts, sheets = sorted(_HERE.glob("scripts/*.js")), sorted(_HERE.glob("styles/*.css"))
    modules = {f"paceline/{path.name}": _module(path) for path in scripts}
    imports = json.dumps({"imports": modules})
    libraries = [_CHARTS / "uPlot.iife.min.js", *(_FOR_THE_CHAT if chat else ())]
    styles = "\n".join(map(_read, [_CHARTS / "uPlot.min.css", *sheets]))
    # The browser itself then keeps the page from every other host.
    policy = (
        "default-src 'none'; connect-src 'self'; img-src data:; style-src 'unsafe-inline'; "
        f"script-src data: {' '.join(map(_hash, (imports, _START)))}; "
        "base-uri 'none'; form-action 'none'"
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta http-equiv="X-DNS-Prefetch-Control" content="off">
<title>Paceline</title>
<link rel="icon" href="{_data_url("image/svg+xml", _read(_HERE / "icon.svg"))}">
<style>{styles}</style>
<script type="importmap">{imports}</script>
{"".join(map(_library, libraries))}
<script type="module">{_START}</script>
</head>"""


def _module(path: Path) -> str:
    """A module at a data URL has no folder, so it names its neighbours through the import map."""
    source = _read(path).replace('from "./', 'from "paceline/')
    return _data_url("text/javascript", f"{source}//# sourceURL={path.name}\n")


def _library(path: Path) -> str:
    """At a data URL, since its text may hold what would end a script element."""
    licences = "\n".join(map(_read, sorted(path.parent.glob("LICENSE*"))))
    source = f"/*\n{licences}*/\n{_read(path)}"
    return f'<script src="{_data_url("text/javascript", source)}"></script>'


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _data_url(media_type: str, text: str) -> str:
    return f"data:{media_type};base64,{b64encode(text.encode()).decode()}"


def _hash(script: str) -> str:
    return f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'"
