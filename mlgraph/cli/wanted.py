"""[GRAPH ...] [NAME=VALUE ...]: the graphs that `export` works on, each with the words that are for it."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping, Sequence

from mlgraph.api.bounds import Bounds
from mlgraph.api.exporting import Wanted
from mlgraph.api.model import Model, engine_of
from mlgraph.api.sizes import size_names
from mlgraph.cli.call import Call, chosen_graph
from mlgraph.cli.options import assignments, at_least
from mlgraph.cli.values import Random, is_type, parse_value
from mlgraph.core.elements import ELEMENTS
from mlgraph.core.errors import InputError, did_you_mean
from mlgraph.core.signature import Parameter

_STORED = ".stored"


def values_in(words: Iterable[str]) -> dict[str, str]:
    return assignments((word for word in words if "=" in word), "NAME=VALUE")


def sizes_in_types(texts: Mapping[str, str]) -> list[str]:
    """The names in types such as `f32[N,2]`."""
    types = (parse_value(name, text, takes_words=False) for name, text in texts.items() if is_type(text))
    return size_names(Parameter("", shape=each.shape) for each in types)


def wanted_graphs(model: Model, words: Sequence[str], bounds: Bounds) -> list[Wanted]:
    """`bounds` are those that the model was not loaded with."""
    source, texts = engine_of(model).source, values_in(words)
    named = [chosen_graph(source, word) for word in words if "=" not in word]
    graphs = {x: source.outline.graphs[x] for x in named or [chosen_graph(source, None)]}
    taken = {graph: _words_for(graph, parameters, texts) for graph, parameters in graphs.items()}
    for name in sorted(texts.keys() - {x for own in taken.values() for pair in own.items() for x in pair}):
        parameters = [each for own in graphs.values() for each in own]
        known = [*(each.name for each in parameters), *size_names(parameters)]
        hint = did_you_mean(name, known) or f"there are {', '.join(dict.fromkeys(known)) or 'none'}"
        hint += f"; a const is set with -D {name}={texts[name]}" * name.isidentifier()
        raise InputError(f"there is no parameter or size '{name}' in {' or '.join(graphs)}", hint=hint)
    return [
        _wanted(model, graph, {name: texts[word] for name, word in own.items()}, bounds)
        for graph, own in taken.items()
    ]


def _words_for(graph: str, parameters: Sequence[Parameter], texts: Mapping[str, str]) -> dict[str, str]:
    """For each name that the graph has, the name on the command line. `GRAPH.NAME` comes before `NAME`."""

    def among(names: Iterable[str]) -> dict[str, str]:
        return {name: word for name in names for word in (name, f"{graph}.{name}") if word in texts}

    words = among(each.name + suffix for each in parameters for suffix in ("", _STORED))
    own_types = sizes_in_types({name: texts[word] for name, word in words.items()})
    return words | among([*size_names(parameters), *own_types])


def _wanted(model: Model, graph: str, texts: Mapping[str, str], bounds: Bounds) -> Wanted:
    try:
        stored = {x.removesuffix(_STORED): at_least(1)(y) for x, y in texts.items() if x.endswith(_STORED)}
    except argparse.ArgumentTypeError as error:
        raise InputError(f"the number of stored values: {error}") from None
    texts = {name: text for name, text in texts.items() if not name.endswith(_STORED)}
    parameters = []
    for each in engine_of(model).source.outline.graphs[graph]:
        lowest = dict(sorted([*each.bounds, *bounds], reverse=True))
        each = each._replace(bounds=tuple(x for x in lowest.items() if x[0] not in texts))
        parameters.append(_as_given(graph, each, texts[each.name]) if each.name in texts else each)
    call = Call(model, graph, texts, parameters)
    return Wanted(graph, call.types(fills_bounds=True), parameters, stored)


def _as_given(graph: str, parameter: Parameter, text: str) -> Parameter:
    """A type with a bounded size counts as declared, so that the size is a parameter too."""
    name, value = parameter.name, parse_value(parameter.name, text, takes_words=parameter.dtype is None)
    if parameter.dtype and isinstance(value, int | float | complex):
        raise InputError(
            f"'{name}' of {graph} has a type, so it is a parameter of the library's function, and not {text}",
            hint=f"write {name}={parameter.dtype} to keep it so, or remove its type to compile {text} in",
        )
    if parameter.dtype or not (isinstance(value, Random) and value.dtype):
        return parameter
    if dict(parameter.bounds).keys().isdisjoint(value.shape):
        return parameter
    dtype = ELEMENTS[value.dtype].read_as
    return parameter._replace(dtype=dtype, shape=value.shape, formulas=value.shape, sparse=value.sparse)
