"""KL divergence against file size, as an SVG that needs no plotting library."""

import math

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 420, 64, 20, 20, 48
MEGABYTES, DECADES = (95, 175), (-3.3, 0.5)
LINES = {
    "plain rounding": ("#b45309", ("rtn-3", "rtn", "int8")),
    "best, --target-size": ("#1d4ed8", ("target-3.3", "target-4.3", "target-5.5")),
}
POINTS = ("best", "gptq", "nf4", "fp8", "w8a8")


def plot(results: dict[str, dict]) -> str:
    def place(name: str) -> tuple[float, float]:
        return _x(results[name]["num_bytes"] / 1e6), _y(results[name]["wikitext"]["kl"])

    shapes = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for kl in (0.001, 0.01, 0.1, 1):
        shapes.append(f'<path d="M{LEFT} {_y(kl)}H{WIDTH - RIGHT}" stroke="#ddd"/>')
        shapes.append(_text(LEFT - 8, _y(kl) + 4, f"{kl:g}", "end"))
    shapes += [_text(_x(size), HEIGHT - BOTTOM + 18, str(size), "middle") for size in range(100, 180, 10)]
    shapes.append(
        _text((LEFT + WIDTH) / 2, HEIGHT - 8, "File size in MB, with 57 MB of embedding left alone", "middle")
    )
    shapes.append(f'<g transform="rotate(-90)">{_text(-HEIGHT / 2 + 14, 16, "KL divergence", "middle")}</g>')
    for row, (label, (colour, names)) in enumerate(LINES.items()):
        present = [name for name in names if name in results]
        path = " ".join("{},{}".format(*place(name)) for name in present)
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes.append(_text(WIDTH - RIGHT - 8, TOP + 14 + 18 * row, label, "end", colour))
        for name in present:
            x, y = place(name)
            shapes += [
                _dot(x, y, colour),
                _text(x - 4, y + 18, f"{results[name]['bits_per_weight']:.1f} bits", "end", colour),
            ]
    for name in filter(results.__contains__, POINTS):
        x, y = place(name)
        shapes += [_dot(x, y, "#333"), _text(x + 8, y + 2, name)]
    font = 'font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" {font}>'
    return "\n".join([opening, *shapes, "</svg>\n"])


def _x(megabytes: float) -> float:
    return round(LEFT + (megabytes - MEGABYTES[0]) / (MEGABYTES[1] - MEGABYTES[0]) * (WIDTH - LEFT - RIGHT), 1)


def _y(kl: float) -> float:
    return round(TOP + (DECADES[1] - math.log10(kl)) / (DECADES[1] - DECADES[0]) * (HEIGHT - TOP - BOTTOM), 1)


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = "#333") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{text}</text>'
