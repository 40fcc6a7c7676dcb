"""Load and partition draws that are Dask arrays, which may not fit in memory."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from pymc_stein.errors import SteinError
from pymc_stein.runtime.dask_tasks import broadcast_object, create_task
from pymc_stein.runtime.slicing import compute_stride, make_segment_slices
from pymc_stein.runtime.threads import map_in_threads

# Chunked draws up to this size are loaded. Above it, methods that support partitions use them.
MAX_EAGER_BYTES = 2**27
# Above this size, methods that need all the draws in memory raise an error.
MAX_LOADABLE_BYTES = 2**30
# Smaller partitions add scheduler overhead, and larger ones need more memory on each worker.
PARTITION_BYTES = 2**24
MIN_DRAWS_PER_PARTITION = 400
# The size of the in-memory subsample, unless that would be fewer than MIN_SAMPLED_DRAWS draws.
SAMPLE_BYTES = 2**26
MIN_SAMPLED_DRAWS = 4000
# The number of blocks that iterate_blocks reads concurrently.
READ_BATCH_SIZE = 3


def is_chunked(draws: xr.Dataset | xr.DataArray) -> bool:
    """Return whether any variable of ``draws`` is a Dask array."""
    arrays = draws.values() if isinstance(draws, xr.Dataset) else [draws]
    return any(array.chunks for array in arrays)


def load_if_small(draws: xr.Dataset) -> xr.Dataset:
    return load_dataset(draws) if draws.nbytes <= MAX_EAGER_BYTES else draws


def load_dataset(draws: xr.Dataset) -> xr.Dataset:
    """Load any Dask arrays of ``draws``, and raise if they exceed ``MAX_LOADABLE_BYTES``."""
    if not is_chunked(draws):
        return draws
    if draws.nbytes > MAX_LOADABLE_BYTES:
        raise SteinError(
            f"This method needs all the draws at once, and they are {draws.nbytes / 1e9:.2g} GB "
            "of Dask arrays. Pass every k-th draw, with idata.sel(draw=slice(None, None, k)), or "
            "call idata.load() if they fit. With default settings, stein_thin, zvcv, "
            "compute_scores and ksd work chunk by chunk."
        )
    return draws.compute()


def count_draw_bytes(draws: xr.Dataset) -> int:
    """Count the bytes of one draw of one chain of ``draws``, as float64."""
    return 8 * sum(math.prod(values.shape[2:]) for values in draws.values())


def make_partition_slices(
    start: int, stop: int, chain_count: int, bytes_per_draw: int
) -> list[slice]:
    """Split the draws from ``start`` to ``stop`` into partitions of about ``PARTITION_BYTES``.

    Each partition spans all the chains, and does not depend on the chunks of the Dask arrays.
    """
    draws_per_partition = max(PARTITION_BYTES // bytes_per_draw, MIN_DRAWS_PER_PARTITION)
    return make_segment_slices(start, stop, chain_count, draws_per_partition)


def compute_sample_stride(
    draws: xr.Dataset, bytes_per_draw: int, min_sample_count: int, max_sample_count: int
) -> int:
    """Compute the stride along ``draw`` that gives the in-memory subsample of ``draws``.

    Over all chains, the subsample has at most ``max_sample_count`` draws, and fewer if they exceed
    ``SAMPLE_BYTES``. ``min_sample_count`` takes precedence over both limits.
    """
    chain_count = draws.sizes["chain"]
    draw_count = draws.sizes["draw"]
    sample_count = min(max_sample_count, max(SAMPLE_BYTES // bytes_per_draw, MIN_SAMPLED_DRAWS))
    stride = compute_stride(chain_count, draw_count, sample_count)
    max_stride = chain_count * draw_count // max(min_sample_count, 1)
    return max(min(stride, max_stride), 1)


def create_partition_tasks(draws: xr.Dataset, partitions: Sequence[slice]) -> list[Any]:
    """Create one Dask task for each of the consecutive ``partitions`` along ``draw``.

    A task returns its partition of ``draws`` as a Dataset, with draws labeled from 0.
    """
    import dask.array as da

    lengths = tuple(partition.stop - partition.start for partition in partitions)
    blocks_by_variable = []
    for variable in draws.values():
        array = da.asarray(variable.data)[:, partitions[0].start : partitions[-1].stop]
        chunks = (-1, lengths, *[-1] * (array.ndim - 2))
        blocks_by_variable.append(array.rechunk(chunks).to_delayed().ravel())
    template = broadcast_object(draws.isel(draw=slice(0)).compute())
    return [
        create_task(fill_template, template, *blocks)
        for blocks in zip(*blocks_by_variable, strict=True)
    ]


def fill_template(template: xr.Dataset, *blocks: np.ndarray) -> xr.Dataset:
    """Label ``blocks``, one (chain, draw, ...) array for each variable of ``template``."""
    pairs = zip(template.items(), blocks, strict=True)
    variables = {name: (empty.dims, block) for (name, empty), block in pairs}
    coords = {**template.drop_dims("draw").coords, "draw": np.arange(blocks[0].shape[1])}
    return xr.Dataset(variables, coords, template.attrs)


def iterate_blocks(values: xr.DataArray) -> Iterator[np.ndarray]:
    """Load ``values`` in row-major order, in blocks of at most ``PARTITION_BYTES``."""
    blocks = split_array(values)
    while batch := list(islice(blocks, READ_BATCH_SIZE)):
        yield from map_in_threads(np.asarray, batch) if values.chunks else map(np.asarray, batch)


def split_array(values: xr.DataArray) -> Iterator[xr.DataArray]:
    """Split ``values`` along its leading axes into blocks of at most ``PARTITION_BYTES``."""
    if values.nbytes <= PARTITION_BYTES:
        yield values
        return
    step = max(PARTITION_BYTES * len(values) // values.nbytes, 1)
    for start in range(0, len(values), step):
        yield from split_array(values[start] if step == 1 else values[start : start + step])
