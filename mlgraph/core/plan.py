"""The plan: everything a runtime needs to run one graph. `transforms` writes it and `exec` reads it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from mlgraph.core.errors import Place
from mlgraph.core.signature import Dense, StateDeclaration

ALIGNMENT: Mapping[str, int] = {"cpu": 64, "gpu": 256}


class Buffer(NamedTuple):
    """Where a step finds some memory.

    `at` is a byte offset from the function's frame in the arena, the number of one of the function's
    parameters, the number of a constant, or a byte offset in the record of the enclosing `Save`. The
    failure record is two i64: the number of the check that failed, counted from 1, and the offending value.
    """

    space: Literal["arena", "parameter", "constant", "failure", "record"]
    at: int
    device: str
    dtype: str
    size: int  # in bytes; negative if known only at run time


class Origin(NamedTuple):
    place: Place
    backward: bool = False


class Launch(NamedTuple):
    kernel: int
    buffers: tuple[Buffer, ...]
    origins: tuple[Origin, ...]
    weights: tuple[int, ...] = ()  # the work of each origin, if the kernel holds a loop


class Copy(NamedTuple):
    """A transfer, if the two buffers are on different devices."""

    source: Buffer
    target: Buffer
    why: str
    origins: tuple[Origin, ...]


class Repeat(NamedTuple):
    times: int | Buffer  # the buffer holds an i64, read once
    body: tuple["Step", ...]
    origins: tuple[Origin, ...]


class While(NamedTuple):
    condition: Buffer
    body: tuple["Step", ...]
    origins: tuple[Origin, ...]


class Branch(NamedTuple):
    condition: Buffer
    then: tuple["Step", ...]
    otherwise: tuple["Step", ...]
    origins: tuple[Origin, ...]


class Call(NamedTuple):
    function: int
    buffers: tuple[Buffer, ...]
    frame: Mapping[str, int]  # for each device, the offset of the callee's frame in the caller's
    origins: tuple[Origin, ...]


class Record(NamedTuple):
    """One entry of the undo log: an i64 for the first element of each row, and then the rows."""

    rows: int
    row_bytes: int
    rows_at: int
    size: int  # with four spare words, for the runtime


def record_layout(rows: int, total_bytes: int) -> Record:
    rows_at, rows_size = (-(-size // 16) * 16 for size in (8 * rows, total_bytes))
    return Record(rows, total_bytes // rows, rows_at, rows_at + rows_size + 32)


class Save(NamedTuple):
    """If the buffer is one of `Undo.states`, keeps a part of it, which the body puts in a record.

    Without a record, or if the log has no room for it, all of the state is copied, and needs no more saves.
    """

    state: Buffer
    record: Record | None
    body: tuple["Step", ...]
    origins: tuple[Origin, ...]


Step: TypeAlias = Launch | Copy | Repeat | While | Branch | Call | Save


class Undo(NamedTuple):
    """The part of a call that can be taken back. Nothing after it can fail, or is interrupted."""

    steps: int  # of the entry, from its first
    states: tuple[int, ...]  # the parameters that these steps write
    logs: Mapping[str, Buffer]  # for each device, in its arena


class Temporary(NamedTuple):
    """A buffer in a function's frame, live from one step to another in the order of `walk`."""

    buffer: Buffer
    first: int
    last: int
    origins: tuple[Origin, ...]


class Function(NamedTuple):
    name: str
    steps: tuple[Step, ...]
    temporaries: tuple[Temporary, ...]


class LibraryCall(NamedTuple):
    """A function of a library, called on a launch's buffers. If it needs a workspace, that is the last."""

    library: str
    function: str
    arguments: Mapping[str, int]


class Kernel(NamedTuple):
    name: str
    device: str
    schedule: str  # how it was lowered: "map", "rows", "product", "custom", ...
    grid: tuple[int, ...]  # blocks on a GPU; on a CPU, one number: independent tasks
    block: tuple[int, ...]
    written: tuple[int, ...]  # which of its buffers it writes
    traffic: int  # bytes read and written
    operations: int
    work_varies: bool = False  # with the data, so that the two counts are estimates
    custom_name: str | None = None  # its name in the program, if the program gave its body
    library_call: LibraryCall | None = None  # which stands in for generated code
    is_chunk: bool = False  # of a loop that is cut up so that it can be interrupted

    @property
    def title(self) -> str:
        """For messages."""
        return self.custom_name or self.name


class Binding(NamedTuple):
    """What the caller passes as one parameter of the entry function."""

    role: Literal["argument", "state", "result"]
    name: str
    type: Dense
    device: str


class Check(NamedTuple):
    message: str  # "{}" stands for the offending value, and "{{}}" for the two braces
    place: Place | None


class Remark(NamedTuple):
    """Something a pass did or declined to do, for the report."""

    topic: Literal[
        "rewrite", "inlined", "kept", "unfused", "in place", "sunk", "not sunk", "derivative", "library",
        "warning",
    ]  # fmt: skip
    subject: str
    detail: str = ""
    place: Place | None = None


class Bound(NamedTuple):
    """The most that a run-time size can be."""

    size: str
    most: int
    place: Place | None = None  # where the data gives the size. None if the arguments do


class Plan(NamedTuple):
    functions: tuple[Function, ...]  # the entry is the last
    bindings: tuple[Binding, ...]
    structure: Any  # how results nest: a result's number, None, a string, or a list of these
    states: tuple[StateDeclaration, ...]
    written_states: tuple[str, ...]
    kernels: tuple[Kernel, ...]
    constants: tuple[bytes, ...]
    checks: tuple[Check, ...]
    undo: Undo
    arena_bytes: Mapping[str, int]
    live_peak_bytes: Mapping[str, int]
    c_prelude: tuple[str, ...]  # in parts, which the plans of one export may share
    c_kernels: tuple[str, ...]  # apart, so that they can be compiled on every core
    cuda_prelude: tuple[str, ...]
    cuda_kernels: Mapping[str, str]  # by name
    remarks: tuple[Remark, ...] = ()
    pass_seconds: tuple[tuple[str, float], ...] = ()
    bounds: tuple[Bound, ...] = ()

    @property
    def compiled_for_cpu(self) -> list[Kernel]:
        """The kernel that each of `c_kernels` is."""
        return [each for each in self.kernels if each.device == "cpu" and not each.library_call]

    @property
    def c(self) -> str:
        return "\n".join((*self.c_prelude, *self.c_kernels))

    @property
    def cuda(self) -> str:
        return "\n".join((*self.cuda_prelude, *self.cuda_kernels.values()))


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    """Each step, followed by those nested in it. Calls are not entered."""
    for step in steps:
        yield step
        if isinstance(step, Repeat | While | Save):
            yield from walk(step.body)
        elif isinstance(step, Branch):
            yield from walk(step.then + step.otherwise)
