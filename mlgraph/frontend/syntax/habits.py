"""What to write instead, for what people bring along from Python, NumPy, PyTorch, JAX and C."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType

from mlgraph.core.elements import DTYPES, NUMPY_TYPES, is_integer
from mlgraph.core.errors import CompileError, MissingError, did_you_mean


def _by_word(table: Mapping[str, str]) -> Mapping[str, str]:
    return MappingProxyType({word: advice for words, advice in table.items() for word in words.split()})


KEYWORDS = _by_word(
    {
        "def": "write a function as 'graph name(parameters) { ... }'",
        "elif": "write 'else if'",
        "lambda": "it starts a function, as in 'lambda x: 2 * x'; choose another name",
        "class": "there are no classes: group values with record(...)",
        "break continue": "in a loop, write it alone as a statement; elsewhere, choose another name",
        "pass": "leave the braces empty",
        "from": 'write import "file.mlg" as name',
        "raise": 'write assert condition, "message"',
        "global nonlocal": "a graph can update any state of its file, with ':='",
        "with": "pin operations to a device with 'on gpu { ... }'",
    }
)

# Another package's name for the very same function, and then the library's.
_SYNONYMS = {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "absolute": "abs",
    "fabs": "abs",
    "amax": "max",
    "amin": "min",
    "around": "round",
    "rint": "round",
    "conjugate": "conj",
    "cumulative_sum": "cumsum",
    "cumulative_prod": "cumprod",
    "expit": "sigmoid",
    "psi": "digamma",
    "erf_inv": "erfinv",
    "bessel_i0e": "i0e",
    "bessel_i1e": "i1e",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "matrix_exp": "expm",
    "movedim": "moveaxis",
    "swapdims": "swapaxes",
    "topk": "top_k",
    "randperm": "random_permutation",
    "take_along_dim": "take_along_axis",
    "swish": "silu",
    "psum": "all_sum",
    "pmean": "all_mean",
    "pmax": "all_max",
    "allgather": "all_gather",
}

NAMES = _by_word(
    {
        **{name: f"it is called {ours}" for name, ours in _SYNONYMS.items()},
        "np jnp numpy scipy torch jax math F": "the library's functions need no prefix: write exp(x)",
        "true false": "write True or False",
        "null none": "write None",
        "float float32": "the element type is f32, and cast(x, f32) converts to it",
        "float16 half bfloat16": "the half-precision element types are f16 and bf16",
        "float64 double": "the element type is f64",
        "complex64 complex128": "the complex element types are c64 and c128",
        "int int64 long": "the element type is i64: cast(x, i64) converts a tensor, and floor(x) a number",
        **{
            NUMPY_TYPES[dtype].name: f"the element type is {dtype}"
            for dtype in DTYPES
            if is_integer(dtype) and dtype != "i64"
        },
        "left_shift right_shift": "write x << n or x >> n",
        "bitwise_count bit_count population_count": "use popcount",
        "bitcast_convert_type": "use bitcast",
        "print": "return the value to see it",
        "list tuple": "write [each for each in items]",
        "dict": "group named values with record(...)",
        "reversed": "write items[::-1], which works on a range too",
        "map filter": "write a comprehension, such as [f(each) for each in items]",
        "e": "write exp(1)",
        "newaxis": "write None",
        "mm bmm mv": "write a @ b",
        "inner": "use einsum",
        "pow": "write x ** y",
        "logical_and logical_or logical_not logical_xor": "use &, |, ~ and ^",
        "tensor asarray": "use array",
        "cat concat hstack vstack": "use concatenate or stack",
        "ravel flatten view": "use reshape; reshape(x, -1) gives one axis",
        "permute": "use transpose",
        "unsqueeze": "use expand_dims",
        "clamp": "use clip",
        "astype to": "write cast(x, f32)",
        "scaled_dot_product_attention sdpa": "use attention(q, k, v, mask, causal, scale)",
        "dot_product_attention": "use attention, whose heads come before its tokens",
        "conv convolution conv_general_dilated": "use conv1d, conv2d or conv3d, with the channels first",
        "conv_transpose": "use conv_transpose1d, conv_transpose2d or conv_transpose3d",
        "instance_norm": "use group_norm, with a group for each channel",
        "standardize": "along the last axis, use layer_norm",
        "adaptive_avg_pool2d": "for one value in each channel, write mean(x, [-2, -1])",
        "nll_loss": "use cross_entropy, which takes log-probabilities as well as logits",
        "linear": "write x @ w.T + b",
        "embedding": "index the table: write w[ids]",
        "adamw": "use adam, whose weight_decay is decoupled",
        "clip_grad_norm clip_grad_norm_ clip_by_global_norm": "use clip_by_norm(grads, limit)",
        "detach": "use stop_gradient",
        "backward value_and_grad": "compute the loss, and then write grad(loss, x)",
        "jacfwd jacrev": "compute y, and then write jacobian(y, x)",
        "custom_vjp custom_jvp": "use custom_gradient",
        "checkpoint remat": "use recompute",
        "scan fori_loop while_loop": "write 'for' or 'while': they run inside the compiled code",
        "cond": "for a branch, write 'if'; the library has no condition number",
        "all_reduce allreduce": "use all_sum, all_mean or all_max",
        "all_min pmin": "write -all_max(-x)",
        "bcast": "to give every rank the x of rank 0, write all_sum(where(rank() == 0, x, 0))",
        "reduce_scatter psum_scatter": "write all_sum(x)[rank()]",
        "world_size get_world_size process_count axis_size": "use ranks()",
        "get_rank process_index axis_index": "use rank()",
        "percentile": "write quantile(x, q / 100)",
        "interp1d": "for straight lines, use interp(x, xp, fp)",
        "mgrid ogrid": 'use meshgrid(..., indexing="ij")',
        "euler_gamma": "write -digamma(1)",
        "rand random uniform random_sample": "use random_uniform(shape)",
        "randn normal standard_normal": "use random_normal(shape)",
        "randint random_randint random_integers": "use random_int(low, high, shape)",
        "permutation shuffle random_shuffle": "use random_permutation(x)",
        "choice random_choice": "index with random_int, random_categorical or random_permutation",
        "standard_exponential": "use random_exponential(shape)",
        "standard_gamma": "use random_gamma(alpha, shape)",
        **{
            name: f'random_{name} draws from it, and "mlgraph/distributions.mlg" has its log-density'
            for name in ("bernoulli", "categorical", "exponential", "poisson")
        },
        "copy clone": "a tensor is a value: y = x is enough",
        "at": "write x[i] = v or x[i] += v",
        "append extend": "join lists with '+', as in items += [x], and tensors with concatenate",
    }
)

_PARAMETERS = MappingProxyType(
    {"dim": "axis", "dims": "axes", "size": "shape", "learning_rate": "lr", "epsilon": "eps"}
    | {"is_causal": "causal", "attn_mask": "mask", "train": "training", "target": "labels"}
)

# Each pattern must match a line in which a NUL stands before the token that the parser refused.
_SYNTAX = (
    (r"^\s*import\b", 'write import "file.mlg" as name; the library needs no import'),
    (r"^\s*\0\w+\s*=(?!=)", "outside a graph, write 'const name = ...' or 'state name = ...'"),
    (r"^\s*\0['\"]", "a comment starts with '#'"),
    (r"^\s*\0?(//|/\*)", "a comment starts with '#'"),
    (r"^\s*\0@", "there are no decorators: every graph is compiled"),
    (r"^\s*const\s+\w+\s*\0[,:]", "write one 'const name = value' for each name, without a type"),
    (r"(^|[{;])\s*\w+\s*\0:(?!\s*$)", "a local takes the type of its value: write 'name = ...'"),
    (r"\0:\s*(#.*)?$|\b(if|else|for|while|graph)\b.*\0:", "a block is written in braces, not after a colon"),
    (r"\0kernel\s+\w", "a kernel belongs at the top of the file: is a '}' missing before this one?"),
    (r"\0else\s*\{", "only an 'if' has an 'else'; to tell how a loop ended, set a flag before its 'break'"),
    (r"\0import\s", "an import belongs at the top of the file"),
    (r"&\0&|\|\0\|", "write 'and' and 'or' for scalars, and '&' and '|' for tensors"),
    (r">>\0>", "there is no '>>>': '>>' shifts zeros into an unsigned type, such as u32"),
    (r"[(,\[]\s*\0\*", "there is no unpacking with '*': pass the list itself, or join lists with '+'"),
    (r"\bf\0['\"]", 'there are no f-strings: list the parts, as in assert n > 0, "n is", n'),
    (r"(\+\+|--)\0\s*([;}]|$)", "write 'x += 1' or 'x -= 1'"),
    (r"[-+*/%@&|^<>,=]\s*(#.*)?\0$", "to run on over a line end, put the expression in '( )'"),
    (r"\b(if|while|assert)\b[^{]*\0=", "compare with '=='"),
    (r"\d\0[a-zA-Z(]", "multiplication needs its '*', and a name cannot start with a digit"),
    (r"->\s*\0None", "leave out '-> None'"),
    (r"[=(,]\s*\0\{|\breturn\s*\0\{", "there are no dictionaries: use record(...)"),
    (r"\s//[^\0]*\0", "'//' divides; a comment starts with '#'"),
)


def syntax_advice(line: str, column: int) -> str | None:
    marked = f"{line[: column - 1][-200:]}\0{line[column - 1 :][:200]}"
    return next((advice for pattern, advice in _SYNTAX if re.search(pattern, marked)), None)


def undefined(name: str, own: Sequence[str], library: Sequence[str]) -> CompileError:
    """A name that another package has is no misspelling: the library's nearest would be another function."""
    message, package = f"'{name}' is not defined", _package_with(name)
    if hint := NAMES.get(name):
        return CompileError(message, hint=hint)
    typo = did_you_mean(name, own if package else [*own, *library])
    lack = package and f"{package} has this function, but the library does not"
    hint = "; ".join(filter(None, [lack, typo])) or None
    return (CompileError if typo else MissingError)(message, hint=hint)  # perhaps a loop took no step


def _package_with(name: str) -> str | None:
    from mlgraph.frontend.syntax.known_names import JAX, NUMPY, PYTORCH, SCIPY

    packages = {"NumPy": NUMPY, "SciPy": SCIPY, "PyTorch": PYTORCH, "JAX": JAX}
    return next((package for package, names in packages.items() if name in names.split()), None)


def parameter_advice(name: str, known: Iterable[str]) -> str | None:
    return did_you_mean(_PARAMETERS.get(name, name), known)
