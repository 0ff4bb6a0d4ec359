"""The library's functions in NumPy and in PyTorch, to run a generated program's Python form."""

import numpy as np
from science import science_in_numpy, science_in_torch

TYPES = {"bool": np.bool_, "u8": np.uint8, "i8": np.int8, "i32": np.int32, "i64": np.int64}
TYPES |= {"i16": np.int16, "f32": np.float32, "f64": np.float64}
TORCH_TYPES = tuple(TYPES)  # it has next to no arithmetic in the others
TYPES |= {"u16": np.uint16, "u32": np.uint32, "u64": np.uint64}
MOVEMENTS = ("transpose", "reshape", "flip", "tile", "repeat", "broadcast_to", "roll")
_SCIENCE = science_in_numpy()


def _cast(x, dtype):
    x = np.asarray(x)
    if x.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
        limits = np.iinfo(dtype)
        inside = np.where(np.isfinite(x), x, 0).clip(limits.min, limits.max).astype(dtype)
        return np.where(x == np.inf, dtype(limits.max), np.where(x == -np.inf, dtype(limits.min), inside))
    return x.astype(dtype)


def _updated(x, subscript, value, add):
    x = np.array(x)
    if add:
        np.add.at(x, subscript, np.broadcast_to(value, x[subscript].shape))
    else:
        x[subscript] = value
    return x


def _softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _total_type(x):
    return x.dtype if x.dtype.kind == "f" or x.dtype == np.uint64 else np.int64


def _popcount(x):
    x = np.asarray(x)
    octets = np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8)
    return np.unpackbits(octets, axis=1).sum(1).reshape(x.shape).astype(x.dtype)


def _reduction(function, widens=False):
    def reduce(x, axis=None, keepdims=False):
        x = np.asarray(x)
        wide = x.astype(np.float64 if x.dtype.kind == "f" else _total_type(x)) if widens else x
        result = function(wide, axis=axis and tuple(axis), keepdims=keepdims)
        return result.astype(x.dtype) if x.dtype.kind == "f" else result

    return reduce


def numpy_names():
    same = "maximum minimum clip abs where tanh exp log sin sqrt ones pad concatenate argmax array s_"
    return TYPES | {name: getattr(np, name) for name in (*MOVEMENTS, *same.split())} | _SCIENCE | {
        "at": lambda x, subscript: np.asarray(x)[subscript],
        "updated": _updated,
        "cast": _cast,
        "bitcast": lambda x, dtype: np.asarray(x).view(dtype),
        "popcount": _popcount,
        "softmax": _softmax,
        "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "whole": lambda x: x,  # marks an operand of a comparison, for finite differences
        "written": lambda name, x: x,  # follows each update of a state
        "sum": _reduction(np.sum, widens=True),
        "max": _reduction(np.max),
        "min": _reduction(np.min),
        "cumsum": lambda x, axis: np.cumsum(x, axis, _total_type(x)),
        "cumprod": lambda x, axis: np.cumprod(x, axis, _total_type(x)),
        "cummax": np.maximum.accumulate,
        "cummin": np.minimum.accumulate,
        "sort": lambda x, axis: np.sort(x, axis, kind="stable"),
        "argsort": lambda x, axis: np.argsort(x, axis, kind="stable"),
        "top_k": lambda x, k: [np.sort(x, kind="stable")[..., : -k - 1 : -1]],
        "searchsorted": np.searchsorted,
        "grad": lambda y, variables: [np.full_like(each, np.nan) for each in variables],
        "jvp": lambda y, variables, tangents: np.full_like(y, np.nan),
    }  # fmt: skip


def torch_names(torch):
    """Whatever moves elements is done by NumPy on their positions, so the two oracles agree on order."""
    types = {name: torch.from_numpy(np.zeros(0, TYPES[name])).dtype for name in TORCH_TYPES}

    def plain(subscript):
        if isinstance(subscript, tuple):
            return tuple(map(plain, subscript))
        return subscript.numpy() if isinstance(subscript, torch.Tensor) else subscript

    def positions(x):
        return np.arange(x.numel()).reshape(x.shape)

    def picked(x, where):
        return x.reshape(-1)[torch.tensor(np.array(where).reshape(-1))].reshape(np.shape(where))

    def movement(function):
        return lambda x, *arguments: picked(x, function(positions(x), *arguments))

    def updated(x, subscript, value, add):
        places = np.asarray(positions(x)[plain(subscript)])
        value = torch.broadcast_to(value, places.shape).reshape(-1)
        if add:
            return x.reshape(-1).index_add(0, torch.tensor(places.ravel().copy()), value).reshape(x.shape)
        source = positions(x).reshape(-1)
        source[places.ravel()] = x.numel() + np.arange(places.size)
        return picked(torch.cat([x.reshape(-1), value]), source.reshape(x.shape))

    def clip(x, low, high):
        return torch.minimum(torch.maximum(x, x.new_tensor(low)), x.new_tensor(high))

    def pad(x, widths):
        return picked(torch.cat([x.new_zeros(1), x.reshape(-1)]), np.pad(positions(x) + 1, widths))

    def grad(y, variables):
        return torch.autograd.grad(y, variables, create_graph=True, materialize_grads=True)

    def jvp(y, variables, tangents):
        return sum((slope * v).double().sum() for slope, v in zip(grad(y, variables), tangents))

    def written(name, x):
        return x + torch.zeros_like(x, requires_grad=True) if x.is_floating_point() else x

    same = "minimum where tanh exp log sin sqrt sigmoid softmax cumsum cumprod argmax"
    return types | {name: getattr(torch, name) for name in same.split()} | {
        name: movement(getattr(np, name)) for name in MOVEMENTS
    } | science_in_torch(torch) | {
        "s_": np.s_,
        "array": lambda x: x,
        "whole": lambda x: x,
        "written": written,
        "maximum": lambda x, y: torch.maximum(x, torch.as_tensor(y, dtype=x.dtype)),
        "abs": lambda x: x if x.dtype == torch.bool else x.abs(),
        "at": lambda x, subscript: picked(x, positions(x)[plain(subscript)]),
        "updated": updated,
        "clip": clip,
        "cast": lambda x, dtype: x.to(dtype),
        "ones": lambda shape, dtype: torch.ones(shape, dtype=dtype),
        "pad": pad,
        "concatenate": torch.cat,
        "sum": lambda x, axis=None, keepdims=False: x.sum(axis, keepdim=keepdims),
        "max": lambda x, axis, keepdims: x.amax(axis, keepdims),
        "min": lambda x, axis, keepdims: x.amin(axis, keepdims),
        "cummax": lambda x, axis: x.cummax(axis).values,
        "cummin": lambda x, axis: x.cummin(axis).values,
        "sort": lambda x, axis: x.sort(dim=axis, stable=True).values,
        "argsort": lambda x, axis: x.argsort(dim=axis, stable=True),
        "grad": grad,
        "jvp": jvp,
    }  # fmt: skip
