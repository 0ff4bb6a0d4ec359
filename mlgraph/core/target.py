"""The machine that a module is compiled for. The module records it, and the cost models read it."""

from typing import NamedTuple

TAPE_BYTES = 256_000_000  # that one loop may save for its gradient, unless the user says otherwise
PRECISIONS = ("exact", "tf32", "bf16")  # what the operands of f32 products may be rounded to
TENSOR_CORES = "use-tensor-cores"  # what `--disable` calls the schedules that use them


class Target(NamedTuple):
    """A program may use the CPU and the GPU, so there are facts of both. The default GPU is an H100."""

    device: str = "cpu"  # where work goes unless it is pinned: "cpu" or "gpu"
    vector_bytes: int = 32
    vector_registers: int = 16
    cache_bytes: int = 1 << 20  # the second level, of one core
    gpu_architecture: int = 90  # the compute capability, as in sm_90
    multiprocessors: int = 132
    cores: int = 4  # of the machine, however many threads a model uses
    has_lapack: int = 0  # whether SciPy is installed, whose LAPACK the CPU calls

    @property
    def has_tensor_cores(self) -> bool:
        """Of the kind that Ampere brought, which multiply bf16 and tf32 as well as f16."""
        return self.gpu_architecture >= 80

    @property
    def busy_threads(self) -> int:
        """With fewer, much of the GPU stands idle: eight warps for each multiprocessor."""
        return 256 * self.busy_blocks

    @property
    def busy_blocks(self) -> int:
        """A block for each multiprocessor, to the nearest power of two, since sizes so often are one."""
        return 1 << (self.multiprocessors * 4 // 3).bit_length() - 1
