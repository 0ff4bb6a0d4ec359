import numpy as np
from op_rows import FLOATS, PART, summing

# They hold each of the three composites, with odd and even lengths, and terms that irfft must ignore.
TABLE = {
    "fourier": [
        summing("imag(rfft2(x))", (3, 4), result=PART, types=FLOATS, finite=True),
        summing(
            "irfft(x + 1j * y, 5, 0) + irfft(y + 1j * x, 4, 0)[0]",
            (3, 2),
            (3, 2),
            result=PART,
            types=FLOATS,
            finite=True,
        ),
    ]
}

MEANINGS = {name: getattr(np.fft, name) for name in ("rfft2", "irfft")}

TESTED_ELSEWHERE = {
    "ops/test_fourier.py": "fft ifft fft2 fftn ifft2 ifftn rfft rfftn irfft2 irfftn"
    " fftfreq rfftfreq fftshift ifftshift"
}
