"""A bar chart as SVG."""

from html import escape

ROW, LABELS, BARS, MARGIN = 26, 250, 380, 70


def bar_chart(title, values):
    """`values` maps a label to a number. Labels that start with "tensoryard" are coloured."""
    width, height = LABELS + BARS + MARGIN, ROW * (len(values) + 2)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="{ROW - 4}" font-weight="bold">{escape(title)}</text>',
    ]
    for row, (label, value) in enumerate(sorted(values.items(), key=lambda item: -item[1])):
        top, length = ROW * row + 40, round(BARS * value / max(values.values()))
        colour = "#1f6feb" if label.startswith("tensoryard") else "#9aa4ae"
        lines += [
            f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length}" height="19" fill="{colour}"/>',
            f'<text x="{LABELS + length + 6}" y="{top + 14}">{value:,.0f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
