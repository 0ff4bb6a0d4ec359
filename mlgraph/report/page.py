"""The report as one HTML page. All that comes from the program is escaped, and none of it is in a script."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from html import escape
from pathlib import Path
from string import Template

from mlgraph.core.messages import readable_bytes
from mlgraph.core.plan import Origin, Plan
from mlgraph.report.arena import charts_of
from mlgraph.report.facts import Facts, cost
from mlgraph.report.picture import picture_of
from mlgraph.report.sections import Table, kernel_lines, readable_count, tables, topics
from mlgraph.report.terminal import counted, readable_seconds

_TOKEN = re.compile(
    r'(?P<string>"[^"]*")|(?P<comment>#.*)'
    r"|\b(?P<keyword>assert|const|else|for|graph|if|import|in|kernel|on|ref|return|state|unroll|while)\b"
)


def page_of(plan: Plan, facts: Facts, texts: Mapping[str, str]) -> str:
    files = {file: number for number, file in enumerate(texts)}

    def keys(origins: Iterable[Origin]) -> str:
        return _keys(((each.place.file, each.place.line) for each in origins), files)

    arena, peak = (readable_bytes(facts[key]) for key in ("arena_bytes", "live_peak_bytes"))
    return Template(_resource("page.html")).substitute(
        style=_resource("page.css"),
        script=_resource("page.js"),
        title=escape(f"{facts['graph']}({facts['arguments']})"),
        verdict=escape(facts["verdict"]),
        source="".join(_source(facts, texts, files)) or '<p class="hint">This module has no source text.</p>',
        picture=picture_of(plan, keys),
        kernels="".join(_kernels(plan, facts, files)),
        memory=f"{arena} set aside; at most {peak} is live at once",
        arena="".join(charts_of(plan, keys)) or '<p class="hint">This graph stores no temporaries.</p>',
        topics="".join(_topics(facts)),
        tables="".join(map(_table, tables(facts, texts))),
    )


def _resource(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _keys(lines: Iterable[tuple[str, int]], files: Mapping[str, int]) -> str:
    return " ".join(dict.fromkeys(f"{files[file]}:{line}" for file, line in lines if file in files))


def _source(facts: Facts, texts: Mapping[str, str], files: Mapping[str, int]) -> Iterator[str]:
    devices: dict[tuple[str, int], set[str]] = {}
    for kernel in facts["kernels"]:
        for each in kernel["sources"]:
            devices.setdefault((each["file"], each["line"]), set()).add(kernel["device"])
    for each in facts["collectives"]:
        devices.setdefault((each["file"], each["line"]), set()).add(each["device"])
    times = {
        (each["file"], each["line"]): readable_seconds(each["forward_seconds"] + each["backward_seconds"])
        for each in facts.get("profile", {}).get("lines", ())
    }
    for file, text in texts.items():
        yield f"<h3>{escape(file)}</h3>"
        for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
            used = sorted(devices.get((file, number), ()))
            time = f"<small>{times[file, number]}</small>" if (file, number) in times else ""
            focus = ' tabindex="0" role="button"' * bool(used)
            yield (
                f'<div class="{" ".join(["line", *used])}" data-line="{files[file]}:{number}"{focus}>'
                f'<span class="number">{number}</span><code>{_highlighted(line)}</code>{time}</div>'
            )


def _highlighted(line: str) -> str:
    pieces, at = [], 0
    for token in _TOKEN.finditer(line):
        pieces += [
            escape(line[at : token.start()]),
            f'<span class="{token.lastgroup}">{escape(token[0])}</span>',
        ]
        at = token.end()
    return "".join([*pieces, escape(line[at:])])


def _kernels(plan: Plan, facts: Facts, files: Mapping[str, int]) -> Iterator[str]:
    code = _code_of_kernels(plan)
    numbers = {kernel.name: number for number, kernel in enumerate(plan.kernels)}
    for each in sorted(facts["kernels"], key=cost, reverse=True):
        number = numbers[each["name"]]
        work = [f"{readable_bytes(each['bytes'])} each", f"{readable_count(each['operations'])} operations"]
        figures = [counted(each["launches"], "launch"), *([] if each["work_varies"] else work)]
        figures += [readable_seconds(each["seconds"])] if "seconds" in each else []
        figures += [f"from {kernel_lines(each, facts['file'])}"] if each["sources"] else []
        lines = _keys(((source["file"], source["line"]) for source in each["sources"]), files)
        yield (
            f'<details class="kernel" data-kernel="{number}" data-lines="{lines}" hidden><summary>'
            f'<b class="tag {each["device"]}">{escape(each["name"])}</b> '
            f"{escape(', '.join(figures))}</summary>"
            f"<pre>{escape(code.get(each['name'], ''))}</pre></details>"
        )


def _code_of_kernels(plan: Plan) -> dict[str, str]:
    code = dict(zip((each.name for each in plan.compiled_for_cpu), plan.c_kernels))
    for kernel in plan.kernels:
        if call := kernel.library_call:
            arguments = ", ".join(f"{key}={value}" for key, value in call.arguments.items())
            code[kernel.name] = f"// {call.library}: {call.function}({arguments})"
    return code | {name: text.rstrip() for name, text in plan.cuda_kernels.items()}


def _topics(facts: Facts) -> Iterator[str]:
    for title, items, inline, *_ in topics(facts):
        yield f"<dt>{title}</dt><dd>{(', ' if inline else '<br>').join(map(escape, items))}</dd>"


def _table(table: Table) -> str:
    def row(cells: Iterable[str], tag: str) -> str:
        sides = (' class="right"' * (side == ">") for side in table.aligned)
        return (
            f"<tr>{''.join(f'<{tag}{side}>{escape(cell)}</{tag}>' for cell, side in zip(cells, sides))}</tr>"
        )

    body = "".join(row(each, "td") for each in table.rows)
    return (
        f"<section><h2>{table.noun.title()}s</h2>"
        f'<div class="scroll"><table>{row(table.header, "th")}{body}</table></div></section>'
    )
