"""cuSOLVER, and cuBLAS's triangular solve, for real f64 matrices, made of SciPy's LAPACK.

The parameters are those of NVIDIA's headers. Like the libraries, these only queue their work on a stream.
"""

import ctypes

import numpy as np
from fake_cupy import FakeCublas
from scipy.linalg import blas, lapack


def matrix(address, leading, rows, columns):
    first = np.ctypeslib.as_array(ctypes.c_double.from_address(address))
    return np.lib.stride_tricks.as_strided(first, (rows, columns), (8, 8 * leading))


def vector(address, length, element=ctypes.c_double):
    return np.ctypeslib.as_array((element * length).from_address(address))


class SolvingCublas(FakeCublas):
    def _dtrsm_v2(self, side, uplo, trans, diag, m, n, alpha, a, lda, b, ldb):
        assert (side, vector(alpha, 1)[0]) == (1, 1) and self._workspace
        a, b = matrix(a, lda, n, n), matrix(b, ldb, m, n)
        self._stream._add(lambda: np.copyto(b, blas.dtrsm(1, a, b, side, not uplo, trans, diag)))


class FakeCusolver:
    """Every routine asks for `work` elements, and fills them."""

    def __init__(self, machine, work):
        self._machine, self._work, self._stream = machine, work, None

    def cusolverDnCreate(self, handle):
        pass

    def cusolverDnSetStream(self, handle, stream):
        self._stream = self._machine.streams[stream.value or 0]

    def __getattr__(self, name):
        routine, _, query = name.removeprefix("cusolverDnD").partition("_")
        count = {"potrf": 4, "getrf": 4, "geqrf": 4, "orgqr": 6, "syevd": 6, "gesvd": 2}[routine]

        def size(handle, *arguments):
            assert len(arguments) == count + 1
            arguments[-1].contents.value = self._work

        def call(handle, *arguments):
            *values, status = (each.value for each in arguments)

            def run():
                vector(status, 1, ctypes.c_int)[0] = getattr(self, f"_{routine}")(*values)

            self._stream._add(run)

        return size if query else call

    def _spoil(self, work, length):
        assert length >= self._work
        vector(work, self._work)[:] = np.nan

    def _potrf(self, uplo, n, a, lda, work, lwork):
        self._spoil(work, lwork)
        a = matrix(a, lda, n, n)
        a[:], status = lapack.dpotrf(a, lower=not uplo, clean=False)
        return status

    def _getrf(self, m, n, a, lda, work, pivots):
        self._spoil(work, self._work)
        a = matrix(a, lda, m, n)
        a[:], rows, status = lapack.dgetrf(a)
        vector(pivots, n, ctypes.c_int)[:] = rows + 1
        return status

    def _geqrf(self, m, n, a, lda, tau, work, lwork):
        self._spoil(work, lwork)
        a = matrix(a, lda, m, n)
        a[:], vector(tau, n)[:], _, status = lapack.dgeqrf(a)
        return status

    def _orgqr(self, m, n, k, a, lda, tau, work, lwork):
        self._spoil(work, lwork)
        a = matrix(a, lda, m, n)
        a[:], _, status = lapack.dorgqr(a, vector(tau, k))
        return status

    def _syevd(self, jobz, uplo, n, a, lda, w, work, lwork):
        self._spoil(work, lwork)
        a = matrix(a, lda, n, n)
        vector(w, n)[:], a[:], status = lapack.dsyevd(a, compute_v=jobz, lower=not uplo)
        return status

    def _gesvd(self, jobu, jobvt, m, n, a, lda, s, u, ldu, vt, ldvt, work, lwork, rwork):
        self._spoil(work, lwork)
        assert m >= n and jobu == jobvt and jobu in (b"S", b"N")
        left, vector(s, n)[:], right, status = lapack.dgesvd(matrix(a, lda, m, n), full_matrices=False)
        if jobu == b"S":
            matrix(u, ldu, m, n)[:], matrix(vt, ldvt, n, n)[:] = left, right
        return status
