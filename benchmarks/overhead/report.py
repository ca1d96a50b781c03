"""The results as Markdown, and the chart."""

import math
import operator
from statistics import median

from benchmarks.overhead.scenarios import CLIENTS

US = "Toolway"

RIVALS_REQUEST = ("sliced 1", "TensorZero")
OUR_REQUEST = ("sliced 1", US)

COSTS = [
    ("Relayed request, to TensorZero's", OUR_REQUEST, RIVALS_REQUEST, 0.75),
    ("The same, 64 at once", ("sliced 64", US), ("sliced 64", "TensorZero"), 0.65),
    ("Auto turn of two steps, to TensorZero's request", ("auto turn", US), RIVALS_REQUEST, 2),
    ("The same, in a session", ("session turn", US), RIVALS_REQUEST, 3),
    ("Stored response, to TensorZero's request", ("stored response", US), RIVALS_REQUEST, 2.3),
]
RATIOS = [
    *COSTS,
    ("Relayed request, 500 at once, to TensorZero's", ("request 500", US), ("request 500", "TensorZero"), 1),
    ("Relayed chunk, to TensorZero's", ("sliced stream", US), ("sliced stream", "TensorZero"), 1),
    ("Relayed request, to the bare relay's", OUR_REQUEST, ("sliced 1", "bare relay"), 1.55),
    ("Relayed chunk, to the bare relay's", ("sliced stream", US), ("sliced stream", "bare relay"), 1.25),
    ("Chunk in auto mode, to a relayed one", ("sliced auto stream", US), ("sliced stream", US), 1.5),
    ("Request translated from Messages, to a relayed one", ("messages", US), OUR_REQUEST, 1.5),
    ("The same from Responses", ("responses", US), OUR_REQUEST, 1.5),
    ("The same, and stored on disk", ("stored response", US), OUR_REQUEST, 1.5),
    ("200 KB request, to a 2 KB one", ("200 KB", US), OUR_REQUEST, 3),
    ("Turn on a tape of 10,000, to one on 1,000", ("tape of 10,000", US), ("tape of 1,000", US), 1.5),
]
RESOURCES = [
    ("Seconds from start to `/ready`", "start", "seconds", 2),
    ("Idle memory, MB", "start", "memory_mb", 100),
    ("Memory with 2,000 open streams, MB", "2,000 streams", "memory_mb", 300),
]


def spread(values):
    """The median, then the lowest and the highest."""
    if not values:
        return "failed"
    digits = 0 if abs(median(values)) >= 20 else 2
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def markdown(results, names):
    sections = [_targets(results), *(_at_load(results, names, count) for count in CLIENTS)]
    chunks = [[name, spread(results.of("chunk", name, "chunk_us"))] for name in names]
    chunks.append([f"{US} in auto mode", spread(results.of("auto chunk", US, "chunk_us"))])
    sections.append(table("A stream's chunk", ["Through", "CPU, µs"], chunks))
    messages = [
        [name, *(spread(results.of(f"messages relayed {count}", name, "cpu_us")) for count in (1, 64))]
        for scenario, name in results
        if scenario == "messages relayed 1"
    ]
    sections.append(table("The Messages API, relayed", ["Through", "CPU, µs", "With 64 clients"], messages))
    on_redis = [
        [
            scenario.removesuffix(" 1").capitalize(),
            *(spread(results.of(scenario, name, figure)) for figure in ("cpu_us", "redis_us")),
            f"{rounds[0].get('commands', math.nan):.1f}",
        ]
        for (scenario, name), rounds in results.items()
        if name == f"{US} on Redis"
    ]
    if on_redis:
        sections.append(table("With Redis", ["Work", "Toolway's CPU, µs", "Redis's CPU, µs", "Commands"], on_redis))
    return "\n".join(sections)


def costs(results):
    spent = [[f"{scenario}, {name}", spread(results.of(scenario, name, "cpu_us"))] for scenario, name in results]
    ratios = table("Targets", ["CPU as a ratio", "Measured", "At most", "Result"], _ratios(results, COSTS))
    return ratios + "\n" + table("One request", ["Work", "CPU, µs"], spent)


def _ratios(results, wanted):
    rows = []
    for title, ours, theirs, limit in wanted:
        if theirs in results:
            mine, other = results.of(*ours, "cpu_us"), results.of(*theirs, "cpu_us")
            rows.append(_verdict(title, mine and other and list(map(operator.truediv, mine, other)), limit))
        else:
            rows.append([title, "not measured", f"{limit:g}", ""])
    return rows


def _targets(results):
    rows = _ratios(results, RATIOS)
    for title, scenario, figure, limit in RESOURCES:
        all_open = scenario == "start" or min(results.of(scenario, US, "most_at_once") or [0]) == 2000
        rows.append(_verdict(title, all_open and results.of(scenario, US, figure), limit))
    return table("Targets", ["CPU as a ratio, then resources", "Measured", "At most", "Result"], rows)


def _verdict(title, values, limit):
    return [title, spread(values), f"{limit:g}", "met" if values and median(values) <= limit else "**missed**"]


def _at_load(results, names, count):
    def added(scenario, name, figure):
        through, direct = results.of(scenario, name, figure), results.of(scenario, "direct", figure)
        return spread(through and [each - median(direct) for each in through])

    request, stream = f"request {count}", f"stream {count}"
    rows = [
        [
            name,
            spread(results.of(request, name, "cpu_us")),
            added(request, name, "p50_ms"),
            added(request, name, "p99_ms"),
            added(stream, name, "first_token_ms"),
            spread(results.of(request, name, "per_second")),
            spread(results.of(request, name, "memory_mb")),
        ]
        for name in names
    ]
    header = [
        "Through",
        "CPU, µs",
        "Added p50, ms",
        "Added p99, ms",
        "Added to first token, ms",
        "Requests/s",
        "Memory, MB",
    ]
    return table(f"{count} client{'s' * (count > 1)}", header, rows)


def chart(results, names):
    """CPU per request with one client, as bars on a logarithmic scale."""
    costs = sorted((median(values), name) for name in names if (values := results.of("request 1", name, "cpu_us")))
    height = 64 + 30 * len(costs)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 680 {height}" font-family="sans-serif" font-size="14">',
        f'<rect width="680" height="{height}" rx="8" fill="#fff"/>',
        '<text x="16" y="28" font-weight="bold">CPU per relayed request, one client (logarithmic, from 10 µs)</text>',
    ]
    for row, (cost, name) in enumerate(costs):
        top, width = 46 + 30 * row, 135 * math.log10(max(cost, 11) / 10)
        colour = "#2563eb" if name == US else "#94a3b8"
        parts += [
            f'<text x="104" y="{top + 16}" text-anchor="end">{name}</text>',
            f'<rect x="112" y="{top}" width="{width:.0f}" height="22" fill="{colour}"/>',
            f'<text x="{120 + width:.0f}" y="{top + 16}">{cost:,.0f} µs</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
