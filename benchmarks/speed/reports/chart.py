"""Draws the speed benchmark's medians as a small SVG bar chart."""

from collections.abc import Sequence
from html import escape

from benchmarks.speed.reports.figures import Result, by_figure, fastest, rate, shown

# No background, and only mid-tones, so that one file reads on a light page and on a dark one.
_TEXT, _OURS, _PEERS = "#767d87", "#2f7fe0", "#969da6"
_WIDTH, _ROW, _ENGINE_X, _BAR_X, _LONGEST_BAR = 720, 19, 104, 290, 320


def draw(results: Sequence[Result]) -> str:
    """A group of bars for each workload. Each has its own scale, since only ratios matter."""
    shapes, y = [], 0
    for result in results:
        title = f"{result['model'].split('/')[-1]}: tokens per second, {result['threads']} threads"
        shapes.append(_text(0, y, title, bold=True))
        y += _ROW + 8
        for figure, entries in shown(by_figure(result)).items():
            shapes.append(_text(0, y, figure, bold=True))
            peer = fastest(entry for entry in entries if not entry.ours)
            for entry in sorted(entries, key=lambda entry: -entry.speed):
                length = round(_LONGEST_BAR * entry.speed / fastest(entries).speed)
                label, ours = rate(entry.speed), entry.ours
                if ours and peer:
                    label += f" ({entry.speed / peer.speed:.2f}x)"
                shapes += [
                    _text(_ENGINE_X, y, entry.engine),
                    f'<rect x="{_BAR_X}" y="{y + 2}" width="{length}" height="{_ROW - 4}" rx="2" '
                    f'fill="{_OURS if ours else _PEERS}"/>',
                    _text(_BAR_X + length + 6, y, label, bold=ours),
                ]
                y += _ROW
            y += 10
        y += 8
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y - 16}" '
        f'viewBox="0 0 {_WIDTH} {y - 16}" role="img" font-family="system-ui, sans-serif" '
        f'font-size="13" fill="{_TEXT}"><title>Paceline and its peers, in tokens per second</title>'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])


def _text(x: int, row_top: int, words: str, bold: bool = False) -> str:
    weight = ' font-weight="600"' if bold else ""
    return f'<text x="{x}" y="{row_top + 14}"{weight}>{escape(words)}</text>'
