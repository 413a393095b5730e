"""The chart of all speed-ups: a row for each suite, and a dot for each case."""

import math
import random
import statistics

LEFT, PLOT, RIGHT, TOP, ROW = 200, 500, 180, 50, 30
AHEAD, BEHIND = "#2166ac", "#d6402b"


def draw(speedups: dict[str, list[float]]) -> str:
    """An SVG file's text."""
    everything = [0.5, 4, *(value for values in speedups.values() for value in values)]
    low, high = math.floor(math.log2(min(everything))), math.ceil(math.log2(max(everything)))
    width, bottom = LEFT + PLOT + RIGHT, TOP + ROW * len(speedups)

    def x(speedup: float) -> int:
        return round(LEFT + PLOT * (math.log2(speedup) - low) / (high - low))

    def text(left: float, top: float, words: str, anchor: str) -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{words}</text>'

    def path(commands: str, colour: str, thickness: int, more: str = "") -> str:
        return f'<path d="{commands}" stroke="{colour}" stroke-width="{thickness}"{more}/>'

    title = "Speed-up over the fastest peer: a dot for each case, a bar for the geometric mean"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 30}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(width / 2, 25, title, "middle"),
    ]
    for power in range(low, high + 1):
        place, label = x(2**power), f"{2**power}x" if power >= 0 else f"1/{2**-power}"
        parts.append(path(f"M{place} {TOP}V{bottom}", "#ddd" if power else "#555", 1))
        parts.append(text(place, bottom + 18, label, "middle"))

    jitter = random.Random(0)
    for number, (suite, values) in enumerate(speedups.items()):
        middle = TOP + ROW * number + ROW // 2
        losses, wins = [v for v in values if v < 1], [v for v in values if v >= 1]
        for colour, group in (AHEAD, wins), (BEHIND, losses):
            dots = "".join(f"M{x(value)} {middle + jitter.randint(-8, 8)}h0" for value in group)
            parts.append(path(dots, colour, 4, ' stroke-linecap="round" opacity=".7"'))
        mean = statistics.geometric_mean(values)
        summary = f"{mean:.1f}x, {len(losses)} of {len(values)} below 1"
        parts.append(path(f"M{x(mean)} {middle - 12}v24", "black", 2))
        parts.append(text(LEFT - 10, middle + 4, suite, "end"))
        parts.append(text(LEFT + PLOT + 10, middle + 4, summary, "start"))
    return "\n".join([*parts, "</svg>", ""])
