"""All that the runtime asks of a GPU. CuPy implements it, and so does the emulator.

Copies and launches are queued and run in order. The host may use their effects only after `synchronize`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from mlgraph.core.elements import Array, Shape, dtype_of
from mlgraph.core.plan import Kernel
from mlgraph.core.target import Target

VECTOR_ALIGNMENT = 16  # kernels rely on every buffer starting at a multiple of this
POISON = 0xFF  # each byte of memory that the emulator leaves undefined, which makes a float NaN

T = TypeVar("T")
GpuArray: TypeAlias = Any  # a CuPy array, or the emulator's. Both have NumPy's attributes.
Action: TypeAlias = Callable[[], None]


class Span(NamedTuple):
    address: int
    size: int  # in bytes
    dtype: str


class GraphNode(NamedTuple):
    """Where an action stands in a graph. Those of one stream run in order."""

    stream: int
    waits_for: tuple[int, ...]  # earlier actions on other streams, by number


class EmulatedArray(np.ndarray[Any, Any]):
    """An array in the emulator's memory."""

    def get(self) -> Array:
        """A copy on the host, as from a CuPy array."""
        return np.array(self, order="C")


class Resident(NamedTuple):
    """An argument that is in a GPU's memory already."""

    array: GpuArray
    borrowed: bool = False  # from another library, which may reuse the memory as soon as the call returns

    def on_host(self) -> Array:
        with self.on_its_card():
            array: Array = self.array.get()
        return array

    def on_its_card(self) -> AbstractContextManager[object]:
        """CuPy works on the current card and its stream, wherever an array is."""
        return nullcontext() if isinstance(self.array, EmulatedArray) else self.array.device


class Communicator(ABC):
    """Moves data between the GPUs of a group's ranks. Each must queue the same collectives in order."""

    captures = 0  # of graphs that the ranks have made together

    @abstractmethod
    def prepare(self, kind: str, count: int, source: Span, target: Span) -> Callable[[int], None]:
        """A function that queues one collective on a stream. The two buffers may be the same."""


class Gpu(ABC):
    communicator: Communicator | None = None  # once it has joined the other ranks
    keeps_buffers_apart = False  # each temporary needs an allocation of its own, and not a part of the arena
    survives_faults = False  # a faulty custom kernel raises a RunError, and the device can still be used

    @abstractmethod
    def session(self) -> AbstractContextManager[None]:
        """Surrounds every other call, and turns the device's errors into ours. Sessions may nest."""

    @abstractmethod
    def resume(self, function: Callable[[Any], T], argument: Any) -> T:
        """Call a function in a session. It costs less, since it relies on there having been one before."""

    @abstractmethod
    def empty(self, dtype: str, shape: Shape) -> GpuArray:
        """Raises MemoryError if there is no room."""

    @abstractmethod
    def pinned(self, size: int) -> Array:
        """Bytes on the host that the GPU can copy while the host goes on."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def owns(self, array: object) -> bool: ...

    @abstractmethod
    def address(self, array: GpuArray) -> int: ...

    @abstractmethod
    def load(self, source: str, kernels: Sequence[Kernel]) -> Any:
        """Compile the CUDA text of these kernels into a module."""

    @abstractmethod
    def prepare(self, module: Any, kernel: Kernel, buffers: Sequence[Span]) -> Action:
        """An action that queues one launch, or one library call."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None:
        """Either address may be the host's."""

    @abstractmethod
    def capture(self, actions: Sequence[Action], nodes: Sequence[GraphNode]) -> Action | None:
        """An action that queues all of these at once, or None if the capture was broken.

        They may only launch and copy on the device.
        """

    @abstractmethod
    def timed(self, action: Action) -> Callable[[], float]:
        """Do an action. After `synchronize`, the result gives the seconds that the device spent on it."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def connect(self, site: str) -> Communicator:
        """All ranks must ask at once, and may hold meetings at this site."""

    def flush(self) -> None:  # noqa: B027
        """See that what is queued gets done, even if the host now waits for another rank."""

    def probe(self) -> None:  # noqa: B027
        """Raises a DeviceError if no kernel can be compiled and loaded."""

    def described(self, target: Target) -> Target:
        """The target, with this GPU's architecture and size."""
        return target

    def stream(self) -> int:
        """The `cudaStream_t` that work goes on, for a library."""
        return 0

    def from_peer(self, argument: Resident, name: str) -> Resident:
        """A copy of an argument that is on another card, with a warning. Any other comes back as it is."""
        return argument

    def upload(self, array: Array) -> GpuArray:
        """A copy of a contiguous host array."""
        with self.session():
            copy = self.empty(dtype_of(array.dtype) or "", array.shape)
            self.copy(self.address(copy), array.ctypes.data, array.nbytes)
            self.synchronize()
        return copy
