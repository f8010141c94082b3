"""The suite's rows as text, and as a chart."""

import matplotlib
from matplotlib.figure import Figure

# The chart has the peer of each goal in these rows, but not memcpy, which does other work.
CHARTED = (
    "all_gather, 64 MiB",
    "all_gather, 1 KiB",
    "all_reduce, 64 MiB, 2",
    "1,000 async",
    "DDP",
    "slice_intervals, 100,000",
    "FP8 encode, bfloat16",
    "block FP8",
    "move",
)


def times(speedup):
    return f"{speedup:.{2 if speedup < 2 else 1 if speedup < 20 else 0}f}×"


def verdict(peer):
    if peer.goal is None:
        return ""
    return f"**{peer.goal:g}×, missed**" if peer.is_missed else f"{peer.goal:g}×"


def growth(small, large):
    """Ten is linear. More than a quarter above that is no longer noise."""
    ratio = large.ours.median / small.ours.median
    return f"**{ratio:.1f}, missed**" if ratio > 12.5 else f"{ratio:.1f}"


def one_line(row):
    peers = [
        f"{peer.name} {peer.times}: {times(peer.speedup)} {verdict(peer).strip('*')}".strip()
        for peer in row.peers
    ]
    return f"{row.table:8}{row.work:52}{row.ours!s:>16}   " + " | ".join([*peers, row.note]).strip(
        " |"
    )


def markdown(header, lines):
    return "".join(
        f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *lines]
    )


def beside_peers(rows, cores):
    lines = []
    for row in rows:
        own = [row.work + (" †" if row.busy_processes > cores else ""), str(row.ours)]
        for peer in row.peers:
            lines.append([*own, peer.name, str(peer.times), times(peer.speedup), verdict(peer)])
            own = ["", ""]
        if not row.peers:
            lines.append([*own, "", "", "", ""])
    return markdown(["Work", "Ours", "Peer", "Its time", "Speedup", "Goal"], lines)


def tables(rows, cores):
    def of(table):
        return [row for row in rows if row.table == table]

    sizes = [
        [row.work, str(row.ours), *(times(p.speedup) for p in row.peers)] for row in of("sizes")
    ]
    by_work = {row.work: row for row in of("goals")}
    pairs = list(zip(of("tenfold")[::2], of("tenfold")[1::2], strict=False))
    for work, large in by_work.items():
        if "2.7 GB" in work and (small := by_work.get(work.replace("2.7 GB", "270 MB"))):
            pairs.append((small, large))
    tenfold = [
        [
            large.work,
            str(small.ours),
            str(large.ours),
            growth(small, large),
        ]
        for small, large in pairs
    ]
    return "\n".join(
        [
            beside_peers(of("goals"), cores),
            beside_peers(of("others"), cores),
            markdown(["Work", "Ours", "Over Open MPI", "Over Gloo"], sizes),
            markdown(["Work", "A tenth of it", "All of it", "Ratio"], tenfold),
            "".join(f"- {row.work}: {row.note}\n" for row in rows if row.note),
        ]
    )


def draw(rows, machine, path):
    bars = [
        (f"{row.work}  ·  {peer.name}", peer)
        for row in rows
        if row.table == "goals" and row.work.startswith(CHARTED)
        for peer in row.peers
        if peer.name != "memcpy"
    ]
    figure = Figure(figsize=(9, 1 + 0.27 * len(bars)), layout="constrained")
    axes = figure.subplots()
    speedups = [peer.speedup for _, peer in bars]
    colours = ["#2f6fb3" if speedup >= 1 else "#c8553d" for speedup in speedups]
    drawn = axes.barh([name for name, _ in bars], [s - 1 for s in speedups], left=1, color=colours)
    axes.bar_label(drawn, [times(speedup) for speedup in speedups], padding=3, fontsize=9)
    axes.set_xscale("log")
    axes.set_xlim(min([1, *speedups]) / 2.5, max([1, *speedups]) * 1.8)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}×")
    axes.xaxis.set_minor_formatter(lambda value, _: "")
    axes.axvline(1, color="#444", linewidth=0.8)
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    hardware = "{cores} cores of an {processor} with {vectors}".format(**machine)
    axes.set_xlabel(f"Tensorferry's speed over the peer's, on {hardware}", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorferry"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
