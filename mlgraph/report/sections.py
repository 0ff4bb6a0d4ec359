"""The report in words: the tables and lists that the text and the page both show."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from mlgraph.core.messages import readable_bytes
from mlgraph.core.symbols import is_derived
from mlgraph.report.facts import Facts, cost
from mlgraph.report.terminal import counted, readable_seconds


class Table(NamedTuple):
    header: tuple[str, ...]
    aligned: str  # for each column, "<" or ">"
    rows: list[tuple[str, ...]]  # the most important first
    noun: str


class Topic(NamedTuple):
    title: str
    items: list[str]  # the most important first
    inline: bool = False  # the items are short enough to share a line
    brief_items: int | None = 2  # how many a brief report shows, unless they share a line; None for all
    is_alarming: bool = False


def tables(facts: Facts, texts: Mapping[str, str]) -> Iterator[Table]:
    if facts["kernels"]:
        yield _kernel_table(facts)
    if facts["collectives"]:
        yield _collective_table(facts)
    if facts.get("profile", {}).get("lines"):
        yield _line_table(facts, texts)


def topics(facts: Facts) -> list[Topic]:
    main = facts["file"]
    states = {
        flag: [each["name"] for each in facts["states"] if each["in_place"] == flag] for flag in (True, False)
    }
    everything = [
        Topic("Warnings", _warnings(facts), brief_items=None, is_alarming=True),
        Topic("Time", _time(facts), brief_items=None),
        Topic("Bounds", _bounds(facts), brief_items=4),
        Topic("Size", _size(facts)),
        Topic("Transfers", _copies(facts["transfers"], main), brief_items=4, is_alarming=True),
        Topic("Copies", _copies(facts["copies"], main)),
        Topic("Undo log", _saves(facts)),
        Topic("Derivatives", _by_subject(facts, "derivatives"), brief_items=4),
        Topic("Loop kernels", _loops(facts, one_kernel=True), brief_items=4),
        Topic("Loops kept", _loops(facts, one_kernel=False), brief_items=4),
        Topic("Libraries", _by_subject(facts, "missing_libraries") + _library_calls(facts)),
        Topic("Calls kept", _calls(facts, inlined=False), inline=True),
        Topic("Inlined", _calls(facts, inlined=True), inline=True),
        Topic(
            "Rewrites",
            [
                each["name"] + (f" x{each['places']}" if each["places"] > 1 else "")
                for each in facts["rewrites"]
            ],
            inline=True,
        ),
        Topic("Not fused", _unfused(facts)),
        Topic("In place", states[True], inline=True),
        Topic("Not in place", states[False], inline=True),
        Topic("Compiling", _compiling(facts), inline=True),
    ]
    return [each for each in everything if each.items]


def kernel_lines(kernel: Facts, main: str) -> str:
    sides = [[each for each in kernel["sources"] if each["gradient"] == flag] for flag in (False, True)]
    return "; ".join(prefix + _ranges(side, main) for prefix, side in zip(("", "grad "), sides) if side)


def readable_count(number: float) -> str:
    for prefix in ("", "k", "M", "G"):
        if number < 999.5:
            return f"{number:.3g}{prefix}"
        number /= 1000
    return f"{number:,.0f}T"


def _kernel_table(facts: Facts) -> Table:
    timed = all("seconds" in each for each in facts["kernels"])
    rows = []
    for each in sorted(facts["kernels"], key=cost, reverse=True):
        work = [readable_seconds(each["seconds"])] if timed else []
        if each["work_varies"] or (timed and facts["bounds"]):
            work += ["varies", "varies"]
        elif timed:
            work += [f"{each['gb_per_second']:.1f}", f"{each['gflop_per_second']:.1f}"]
        else:
            work += [readable_bytes(each["bytes"]), readable_count(each["operations"])]
        rows.append(
            (each["name"], each["device"], f"{each['launches']:,}", *work, kernel_lines(each, facts["file"]))
        )
    figures = ("time", "GB/s", "GFLOP/s") if timed else ("bytes each", "ops each")
    return Table(("kernel", "on", "launches", *figures, "lines"), f"<<>{'>' * len(figures)}<", rows, "kernel")


def _collective_table(facts: Facts) -> Table:
    timed = all("seconds" in each for each in facts["collectives"])
    ordered = sorted(
        facts["collectives"], key=lambda x: -(x["seconds"] if timed else x["bytes"] * x["times"])
    )
    rows = [
        (
            each["kind"],
            each["device"],
            f"{each['times']:,}",
            f"{each['tensors']:,}",
            readable_bytes(each["bytes"]),
            *([readable_seconds(each["seconds"])] if timed else []),
            "grad " * each["gradient"] + _ranges([each], facts["file"]),
        )
        for each in ordered
    ]
    figures = ("times", "tensors", "bytes each", *["time"] * timed)
    return Table(("collective", "on", *figures, "line"), f"<<{'>' * len(figures)}<", rows, "collective")


def _line_table(facts: Facts, texts: Mapping[str, str]) -> Table:
    profile, sources = facts["profile"], {file: text.split("\n") for file, text in texts.items()}
    total = profile["forward_seconds"] + profile["backward_seconds"]
    rows = []
    for each in profile["lines"]:
        times = each["forward_seconds"], each["backward_seconds"]
        text = (
            "".join(sources[each["file"]][each["line"] - 1 : each["line"]]) if each["file"] in sources else ""
        )
        shown = (readable_seconds(seconds) if seconds else "-" for seconds in times)
        rows.append(
            (
                _ranges([each], facts["file"]) or "-",
                f"{sum(times) / total:.0%}",
                *shown,
                " ".join(text.split()),
            )
        )
    return Table(("line", "share", "forward", "backward", "source"), "<>>><", rows, "line")


def _warnings(facts: Facts) -> list[str]:
    groups = defaultdict(list)
    for each in facts["warnings"]:
        groups[each["message"]].append(each)
    return [_where(group, facts["file"]) + message for message, group in groups.items()]


def _time(facts: Facts) -> list[str]:
    if not (profile := facts.get("profile")):
        return []
    forward, backward = profile["forward_seconds"], profile["backward_seconds"]
    parts = [f"{readable_seconds(forward)} forward"]
    if backward:
        parts.append(f"{readable_seconds(backward)} backward")
    shares = {"copies": profile["copy_seconds"], "collectives": profile["collective_seconds"]}
    if named := [f"{readable_seconds(seconds)} in {name}" for name, seconds in shares.items() if seconds]:
        parts.append(f"of which {' and '.join(named)}")
    if (rest := profile["seconds"] - forward - backward) > 0.05 * profile["seconds"]:
        parts.append(f"and {readable_seconds(rest)} around the kernels")
    items = [f"{', '.join(parts)} (best of {profile['repeats']})"]
    if facts["device"] == "emulator":
        items.append("the emulator's times say nothing about a real GPU")
    return items


def _bounds(facts: Facts) -> list[str]:
    if not facts["bounds"]:
        return []
    given = [f"{each['size']} <= {each['bound']:,}" for each in facts["bounds"] if not each["line"]]
    found = defaultdict(list)
    for each in (each for each in facts["bounds"] if each["line"]):
        found[each["size"].strip("?").partition(".")[0], each["bound"]].append(each)
    return [
        "sizes, bytes and operations are those at the bounds" + f": {', '.join(given)}" * bool(given),
        *(
            f"{_where(group, facts['file'])}a {kind} from the data <= {bound:,}"
            for (kind, bound), group in found.items()
        ),
    ]


def _size(facts: Facts) -> list[str]:
    if facts["too_small_for_gpu"] and ("profile" in facts or facts["device"] in ("gpu", "emulator")):
        return ["too small to gain from a GPU: launches and arguments would cost more than the work"]
    return []


def _copies(copies: Iterable[Facts], main: str) -> list[str]:
    groups = defaultdict(list)
    for each in copies:
        groups[each["why"], each["from"], each["to"]].append(each)
    described = []
    for (why, source, target), group in groups.items():
        size, times = (
            sum((each["bytes"] or 0) * each["times"] for each in group),
            sum(each["times"] for each in group),
        )
        amount = (
            readable_bytes(size) if all(each["bytes"] is not None for each in group) else "a sparse matrix"
        )
        direction = f" to the {target.upper()}" if source != target else ""
        repeats = f" in {times:,} copies" if times > 1 else ""
        described.append((size, f"{_where(group, main)}{amount}{repeats}{direction}: {why}"))
    return [text for _, text in sorted(described, key=lambda each: -each[0])]


def _saves(facts: Facts) -> list[str]:
    if not (saves := facts["saves"]):
        return []
    size = readable_bytes(sum(each["bytes"] * each["times"] for each in saves))
    where, log = _where(saves, facts["file"]), f"in a log of {readable_bytes(facts['log_bytes'])}"
    if facts["launches_exact"]:
        return [f"{where}{size} of state is saved before it is overwritten, {log}"]
    return [
        f"{where}{size} of state (or as the data decides) is saved before it is overwritten, {log}; "
        "if that fills, the state is copied once"
    ]


def _loops(facts: Facts, one_kernel: bool) -> list[str]:
    groups = defaultdict(list)
    for each in facts["loops"]:
        if each["one_kernel"] == one_kernel:
            groups[each["gradient"], each["why"]].append(each)
    return [
        "grad " * gradient + _where(group, facts["file"]) + why for (gradient, why), group in groups.items()
    ]


def _by_subject(facts: Facts, key: str) -> list[str]:
    groups = defaultdict(list)
    for each in facts[key]:
        groups[each["what"]].append(each)
    return [_where(group, facts["file"]) + what for what, group in groups.items()]


def _library_calls(facts: Facts) -> list[str]:
    sources: dict[str, list[Facts]] = defaultdict(list)
    for kernel in facts["kernels"]:
        if kernel["library_call"]:
            sources[kernel["library_call"]] += kernel["sources"]
    return [_where(places, facts["file"]) + function for function, places in sources.items()]


def _calls(facts: Facts, inlined: bool) -> list[str]:
    calls = [each for each in facts["calls"] if each["inlined"] == inlined]
    # What derivatives and `vmap` make of a function are not versions that the user asked for.
    versions = Counter(each["graph"] for each in calls if not is_derived(each["function"]))
    first = {each["graph"]: each for each in reversed(calls)}
    return [
        f"{graph} ({counted(versions[graph], 'version') if versions[graph] > 1 else first[graph]['why']})"
        for graph in dict.fromkeys(each["graph"] for each in calls)
    ]


def _unfused(facts: Facts) -> list[str]:
    groups = defaultdict(list)
    for each in facts["unfused"]:
        groups[each["what"], each["why"]].append(each)
    ordered = sorted(groups.items(), key=lambda each: -len(each[1]))
    return [f"{_where(group, facts['file'])}{what}: {why}" for (what, why), group in ordered]


def _compiling(facts: Facts) -> list[str]:
    passes = facts.get("profile", {}).get("compile_seconds", {})
    items = [
        f"{name} {readable_seconds(passes[name])}" for name in sorted(passes, key=passes.get, reverse=True)
    ]
    return [f"{readable_seconds(sum(passes.values()))} in all", *items] if items else []


def _where(places: Sequence[Facts], main: str) -> str:
    ranges = _ranges(places, main).split(", ")
    text = ", ".join(ranges[:3]) + (", ..." if len(ranges) > 3 else "")
    lines = {each["line"] for each in places if each["line"]}
    if not lines:
        return ""
    return f"line {text}: " if len(lines) == 1 else f"lines {text}: "


def _ranges(places: Iterable[Facts], main: str) -> str:
    """`3-5, 9, layers.mlg:2`."""
    lines = sorted({(each["file"] != main, each["file"], each["line"]) for each in places if each["line"]})
    parts = []
    for _, run in groupby(enumerate(lines), lambda each: (each[1][1], each[1][2] - each[0])):
        (is_import, file, first), *rest = (line for _, line in run)
        numbers = f"{first}-{rest[-1][2]}" if rest else str(first)
        parts.append(f"{os.path.basename(file)}:{numbers}" if is_import else numbers)
    return ", ".join(parts)
