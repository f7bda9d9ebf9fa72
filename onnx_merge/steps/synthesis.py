import numpy as np
from ..data.samples import Samples, Block


def noise(job, count):
    rng = job.rng("noise")
    return Samples.of(
        [
            Block.of(
                {
                    n: (
                        rng.standard_normal((count, *x.shape), np.float32).astype(x.dtype)
                        if x.dtype.kind == "f"
                        else np.broadcast_to(x, (count, *x.shape))
                    )
                    for n, x in job.feeds[0].items()
                }
            )
        ]
    )
