"""Bar charts as SVG. Bars whose label starts with "tensoryard" are coloured."""

from html import escape

ROW, LABELS, BARS, MARGIN = 24, 210, 380, 110


def bar_chart(title, values):
    """`values` maps a label to a number."""
    return _svg(title, _bars(values, 1), len(values) + 1)


def grouped_chart(title, groups):
    """`groups` maps a heading to such values. Each has its own scale, and our ratio to its fastest peer."""
    lines, row = [], 1
    for heading, values in groups.items():
        lines.append(f'<text x="{LABELS}" y="{_top(row) + 16}" font-weight="bold">{escape(heading)}</text>')
        lines += _bars(values, row + 1, shows_ratio=True)
        row += len(values) + 1
    return _svg(title, lines, row)


def _top(row):
    return ROW * row + 10


def _bars(values, first_row, shows_ratio=False):
    lines = []
    for row, (label, value) in enumerate(sorted(values.items(), key=lambda item: -item[1]), first_row):
        top, length = _top(row), round(BARS * value / max(values.values()))
        colour = "#1f6feb" if label.startswith("tensoryard") else "#9aa4ae"
        text = f"{value:,.0f}"
        if label == "tensoryard" and shows_ratio:
            fastest = max(rate for name, rate in values.items() if not name.startswith("tensoryard"))
            text += f" ({value / fastest:.1f}×)"
        lines += [
            f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length}" height="19" fill="{colour}"/>',
            f'<text x="{LABELS + length + 6}" y="{top + 14}">{text}</text>',
        ]
    return lines


def _svg(title, lines, rows):
    start = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABELS + BARS + MARGIN}" height="{_top(rows) + 8}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="{ROW - 2}" font-weight="bold">{escape(title)}</text>',
    ]
    return "\n".join([*start, *lines, "</svg>\n"])
