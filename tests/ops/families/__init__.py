"""The scientific library's part of the op table. Each family has a TABLE, MEANINGS and TESTED_ELSEWHERE."""

from families import (
    attention,
    complex_numbers,
    fourier,
    linalg,
    masks,
    normalisation,
    order,
    pooling,
    special,
)

FAMILIES = (attention, complex_numbers, fourier, linalg, masks, normalisation, order, pooling, special)
