"""What the tests of the compiler ask of each rank."""

import warnings

import mlgraph


def outcomes(comm, text, device, calls, options=None):
    """What each call of `main` gives or raises. A call lists every rank's arguments."""
    with warnings.catch_warnings(action="ignore"):
        model, found = mlgraph.loads(text, device, comm=comm, **options or {}), []
        for arguments in calls:
            try:
                found.append(model.main(*arguments[comm.rank]))
            except mlgraph.Error as error:
                found.append(f"{type(error).__name__}: {error}")
    return found


def results(on_ranks, text, device, arguments, **options):
    """Each rank's outcome of one call, given each rank's arguments."""
    return [each for (each,) in on_ranks(len(arguments), outcomes, text, device, [arguments], options)]
