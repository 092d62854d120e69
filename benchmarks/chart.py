"""A bar chart, as SVG."""

import math
from html import escape

_NAMES, _PANEL, _GAP, _ROW, _TOP = 220, 280, 50, 22, 44
_OURS, _THEIRS, _INK = "#1f6fb2", "#b4bcc4", "#222"


def bars(names: list[str], panels: dict[str, list[float]], ceiling: float) -> str:
    """Panels side by side on one scale. The first name's bars stand out, and a NaN has none."""
    values = [value for panel in panels.values() for value in panel if not math.isnan(value)]
    scale, bottom = _PANEL / max(ceiling, *values), _TOP + _ROW * len(names)
    parts = [_text(_NAMES - 8, _TOP + _ROW * row, name, "end") for row, name in enumerate(names)]
    for number, (title, panel) in enumerate(panels.items()):
        left = _NAMES + number * (_PANEL + _GAP)
        line = left + ceiling * scale
        parts.append(_text(left, 6, title, weight="bold"))
        parts.append(_text(line, _TOP - _ROW, f"ceiling {ceiling:,.0f}", "middle"))
        parts.append(
            f'<path d="M{line:.0f} {_TOP}V{bottom}" stroke="{_INK}" stroke-dasharray="3"/>'
        )
        for row, value in enumerate(panel):
            if not math.isnan(value):
                top, width, colour = _TOP + _ROW * row, value * scale, _THEIRS if row else _OURS
                parts.append(f'<path d="M{left} {top}h{width:.0f}v16H{left}z" fill="{colour}"/>')
                parts.append(_text(left + width + 4, top, f"{value:,.0f}"))
    size = f'width="{_NAMES + len(panels) * (_PANEL + _GAP)}" height="{bottom + 8}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _text(x: float, top: float, text: str, anchor: str = "start", weight: str = "normal") -> str:
    style = f'text-anchor="{anchor}" font-weight="{weight}" fill="{_INK}"'
    return f'<text x="{x:.0f}" y="{top + 12}" {style}>{escape(text)}</text>'
