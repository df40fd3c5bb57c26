"""Draws Propfan's speed over the best peer's, case by case, as an SVG bar chart."""

from __future__ import annotations

from html import escape
from typing import Any

from bench.suite import PROPFAN

WIDTH, ROW = 760, 22
BARS_START, BARS_WIDTH = 150, 400
INK, FAINT, AHEAD, BEHIND = "#1f2328", "#59636e", "#2f6fb7", "#c2571a"


def _text(x: float, y: float, content: str, colour: str = INK, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}"{attributes}>{escape(content)}</text>'


def _bar(case: dict[str, Any], y: int, scale: float) -> list[str]:
    """`y` is the baseline of the row's text."""
    label = _text(BARS_START - 8, y, case["case"], attributes=' text-anchor="end"')
    ratio = case["speedup"]
    if not ratio:
        return [label, _text(BARS_START, y, "no result", FAINT)]
    ours = next(timing["milliseconds"] for timing in case["timings"] if timing["contender"] == PROPFAN)
    colour = AHEAD if ratio >= 1 else BEHIND
    return [
        label,
        f'<rect x="{BARS_START}" y="{y - 12}" width="{ratio * scale:.1f}" height="15" fill="{colour}"/>',
        _text(BARS_START + max(ratio, 1) * scale + 6, y, f"{ratio:.2f}"),
        _text(WIDTH - 16, y, f"{ours:.3f} ms / {ours * ratio:.3f} ms", FAINT, ' text-anchor="end"'),
    ]


def draw(report: dict[str, Any]) -> str:
    ratios = [case["speedup"] for case in report["cases"] if case["speedup"]]
    if not ratios:
        raise ValueError("no case has times for both Propfan and a peer")
    scale = BARS_WIDTH / max(1, *ratios)
    bold = ' font-weight="bold"'
    parts = [
        _text(16, 28, f"Propfan's speed over the best peer's, on {report['setting']['hardware']}", INK, bold),
        _text(16, 46, "The dashed line is the best peer. Times are Propfan's / the peer's.", FAINT),
    ]
    y = 50
    for group, summary in report["summary"].items():
        y += ROW + 10
        mean = f": geometric mean {summary['geometric_mean']:.2f}" if summary else ""
        parts.append(_text(16, y, group[0].upper() + group[1:] + mean, INK, bold))
        top = y + 6
        for case in report["cases"]:
            if case["group"] == group:
                y += ROW
                parts += _bar(case, y, scale)
        parts.append(f'<path d="M{BARS_START + scale:.1f} {top}V{y + 7}" stroke="{INK}" stroke-dasharray="3 2"/>')
    size = f'width="{WIDTH}" height="{y + 20}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>", ""])
