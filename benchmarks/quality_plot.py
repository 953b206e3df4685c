"""KL divergence against file size, as an SVG that needs no plotting library."""

import math
from dataclasses import dataclass
from html import escape
from itertools import count

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 500, 64, 24, 36, 48
LABEL_HEIGHT, LETTER_WIDTH = 11, 6.8
SERIES = {  # a label, a colour, and dashes for those who do not see it
    "llama.cpp": ("llama.cpp, with an importance matrix", "#b45309", "6 4"),
    "gguf": ("nybble, GGUF", "#1d4ed8", "none"),
    "integer": ("nybble, integer safetensors", "#6b7280", "2 3"),
    "trellis": ("nybble, trellis", "#047857", "10 3 2 3"),
}
Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Point:
    series: str
    name: str
    megabytes: float
    kl: float
    kl_error: float


class Axes:
    """Size is linear, and KL logarithmic."""

    def __init__(self, points: list[Point]) -> None:
        sizes, logs = [point.megabytes for point in points], [math.log10(point.kl) for point in points]
        margin = max(max(sizes) - min(sizes), max(sizes) / 10) / 12
        self._sizes, self._logs = (min(sizes) - margin, max(sizes) + margin), (max(logs) + 0.2, min(logs) - 0.2)

    def x(self, megabytes: float) -> float:
        return _between(megabytes, self._sizes, LEFT, WIDTH - RIGHT)

    def y(self, kl: float) -> float:
        return _between(math.log10(kl), self._logs, TOP, HEIGHT - BOTTOM)

    def place(self, point: Point) -> tuple[float, float]:
        return self.x(point.megabytes), self.y(point.kl)

    def shapes(self) -> list[str]:
        (smallest, largest), (top, bottom) = self._sizes, self._logs
        steps = (digit * 10**power for power in count() for digit in (1, 2, 5))
        step = next(step for step in steps if largest - smallest < 12 * step)
        shapes = []
        for size in range(math.ceil(smallest / step) * step, math.ceil(largest), step):
            shapes.append(f'<path d="M{self.x(size)} {TOP}V{HEIGHT - BOTTOM}" stroke="#eee"/>')
            shapes.append(_text(self.x(size), HEIGHT - BOTTOM + 18, f"{size:,}", "middle"))
        for kl in (digit * 10.0**power for power in range(math.floor(bottom), math.ceil(top)) for digit in (1, 2, 5)):
            if bottom <= math.log10(kl) <= top:
                shapes.append(f'<path d="M{LEFT} {self.y(kl)}H{WIDTH - RIGHT}" stroke="#eee"/>')
                shapes.append(_text(LEFT - 6, self.y(kl) + 4, f"{kl:g}", "end"))
        upright = _text(-HEIGHT / 2, 14, "KL divergence (lower is better)", "middle")
        across = _text((LEFT + WIDTH) / 2, HEIGHT - 8, "File size in MB", "middle")
        return [*shapes, across, f'<g transform="rotate(-90)">{upright}</g>']


def plot(title: str, points: list[Point]) -> str:
    axes = Axes(points)
    shapes = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>', *axes.shapes(), _text(LEFT, 22, title)]
    for row, series in enumerate(name for name in SERIES if any(point.series == name for point in points)):
        own, (label, colour, dashes) = [point for point in points if point.series == series], SERIES[series]
        stroke = f'fill="none" stroke="{colour}" stroke-width="1.5" stroke-dasharray="{dashes}"'
        y = HEIGHT - BOTTOM - 70 + 18 * row
        path = " ".join("{},{}".format(*axes.place(point)) for point in _unbeaten(own))
        shapes += [f'<polyline points="{path}" {stroke}/>', f'<path d="M{LEFT + 10} {y - 4}h32" {stroke}/>']
        shapes.append(_text(LEFT + 50, y, label, colour=colour))
        shapes += [f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in map(axes.place, own)]
    font = 'font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" {font}>'
    return "\n".join([opening, *shapes, '<g font-size="10">', *_labels(points, axes), "</g>", "</svg>\n"])


def _unbeaten(points: list[Point]) -> list[Point]:
    """A series' line joins the files that no smaller one of it beats."""
    by_size = sorted(points, key=lambda point: (point.megabytes, point.kl))
    return [point for index, point in enumerate(by_size) if all(point.kl < other.kl for other in by_size[:index])]


def _labels(points: list[Point], axes: Axes) -> list[str]:
    """Each goes to the side of its dot where it covers least."""
    taken: list[Box] = [(x - 4, y - 4, x + 4, y + 4) for x, y in map(axes.place, points)]
    labels = []
    for point in points:
        (x, y), name = axes.place(point), f"{point.name} bits" if point.name.isdigit() else point.name
        width = LETTER_WIDTH * len(name)
        right, left = (x + 5, y - LABEL_HEIGHT), (x - 5 - width, y)
        corners = [right, left] if point.series == "llama.cpp" else [left, right]
        corners += [(x + 5, y), (x - 5 - width, y - LABEL_HEIGHT), (x - width / 2, y - 16), (x - width / 2, y + 5)]
        boxes = [(left, top, left + width, top + LABEL_HEIGHT) for left, top in corners]
        taken.append(box := min(boxes, key=lambda box: sum(_overlap(box, other) for other in taken)))
        labels.append(_text(box[0] + width / 2, box[3] - 2, name, "middle", SERIES[point.series][1]))
    return labels


def _overlap(first: Box, second: Box) -> float:
    return math.prod(max(min(first[i + 2], second[i + 2]) - max(first[i], second[i]), 0) for i in (0, 1))


def _between(value: float, ends: tuple[float, float], start: float, stop: float) -> float:
    return round(start + (value - ends[0]) / (ends[1] - ends[0]) * (stop - start), 1)


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = "#333") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'
