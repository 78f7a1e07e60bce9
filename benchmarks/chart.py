"""A bar chart, in SVG, of how many times faster each row is than its peer."""

import math
from html import escape

LEFT, DECADE, STEP = 250, 130, 24
COLOURS = {"local": "#4c78a8", "ssh": "#f58518", "docker": "#54a24b"}


def chart(rows):
    height = STEP * len(rows) + 60
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    parts.append(
        f'<text x="{LEFT}" y="18" font-weight="bold">Times faster than Hermes Agent (| is the target)</text>'
    )
    for power in range(4):
        x = LEFT + power * DECADE
        parts.append(f'<path d="M{x} 28V{height - 24}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{height - 8}" text-anchor="middle">{10**power}</text>')
    for place, row in enumerate(rows):
        work, backend = row.work.partition(" | ")[0], row.work.rpartition(" ")[2]
        y, faster = 32 + place * STEP, row.peer / row.ours
        width, target = (max(0, DECADE * math.log10(it)) for it in (faster, 1 / row.target))
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(work)}, {backend}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="17" fill="{COLOURS[backend]}"/>',
            f'<path d="M{LEFT + target:.0f} {y - 2}v21" stroke="black" stroke-width="2"/>',
            f'<text x="{LEFT + max(width, target) + 6:.0f}" y="{y + 13}">{faster:.3g}</text>',
        ]
    style = f'width="720" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {style}>', *parts, "</svg>\n"])
