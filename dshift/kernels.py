"""How dshift's inner loops are compiled."""

from typing import Any

import numba
import numpy as np

# Numba compiles a kernel for whatever integer and float types it meets.
Scalar = Any

kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
# These may reorder sums, so they repeat exactly only on one kind of processor.
fast_kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz", "arcp"})
inlined = numba.njit(inline="always", error_model="numpy")  # a call would count references to its arrays
at = np.uint64  # an unsigned index spares numba its check for negative ones
