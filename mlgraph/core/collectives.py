"""The library calls through which ranks exchange tensors. MPI answers them on a CPU, and NCCL on a GPU.

Each takes a source and a target, or one buffer that is both. Its arguments are:

count    the elements of one rank's share: all of the source, but of `sum_scatter` the target
ranks    how many it was compiled for
tensors  how many of the program's tensors the source holds
tag      a digest of their kinds, shapes and order, which must be the same on every rank
"""

from mlgraph.core.plan import Kernel, Launch, LibraryCall

LIBRARY = "ranks"
ALL_SUM, ALL_MAX, ALL_GATHER, SUM_SCATTER = KINDS = "all_sum", "all_max", "all_gather", "sum_scatter"
WAIT = "wait"  # on a CPU, for the collective that was started on the same buffers. It has no arguments
MOST_ELEMENTS = 2**31 - 1  # MPI counts in an int


def collective_of(kernel: Kernel) -> LibraryCall | None:
    """The call, if the kernel starts a collective or waits for one."""
    call = kernel.library_call
    return call if call and call.library == LIBRARY else None


def describe_collective(call: LibraryCall, launch: Launch) -> str:
    """For the message when ranks disagree."""
    count, tensors = call.arguments["count"], call.arguments["tensors"]
    what = f"{call.function} of {count:,} {launch.buffers[0].dtype}" + f" in {tensors} tensors" * (
        tensors > 1
    )
    if not launch.origins:
        return what
    place, is_backward = launch.origins[0]
    return f"{what}, {'for the gradient of' if is_backward else 'at'} {place}"
