"""The scientific library's part of the op table. Each family has a TABLE, MEANINGS and TESTED_ELSEWHERE."""

from families import complex_numbers, fourier, linalg, normalisation, order, pooling, special

FAMILIES = (complex_numbers, fourier, linalg, normalisation, order, pooling, special)
