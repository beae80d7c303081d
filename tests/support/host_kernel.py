"""The CUDA kernel's own source, compiled for the CPU. It shows the arithmetic and the addresses, and no speed."""

import ctypes
import subprocess
import tempfile
from functools import cache
from importlib.resources import files
from pathlib import Path

_AS_CPP = """
#include <math.h>
#define __device__
#define __global__
static thread_local struct { int x; } blockIdx, blockDim, threadIdx;
%s
extern "C" int job_size() { return sizeof(Job); }
extern "C" void reach(Job *job, long long *found) {  // the first and last bytes that it may read, then write
    long long steps[] = {(job->source_height - 1) * job->row, (job->source_width - 1) * job->column, 2 * job->channel};
    found[0] = found[1] = (long long)job->source;
    for (long long step : steps) found[step > 0] += step;
    found[2] = (long long)job->target, found[3] = found[2] + 3LL * job->count - 1;
}
extern "C" void run(Job *job, int blocks, int threads) {
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) draw(*job);
}
"""


@cache
def _library():
    source = _AS_CPP % (files("runtime.backends") / "draw.cu").read_text()
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / "draw.so"
        subprocess.run(["c++", "-O2", "-shared", "-fPIC", "-xc++", "-", "-o", built], input=source.encode(), check=True)
        return ctypes.CDLL(str(built))


def launch(gpu, blocks, threads, arguments):
    """Copies the argument now, as the driver does. Returns the work, which refuses memory that is not the GPU's."""
    library = _library()
    job = ctypes.string_at(ctypes.c_void_p.from_address(arguments).value, library.job_size())

    def work():
        library.reach(job, reach := (ctypes.c_longlong * 4)())
        for first, last in (reach[:2], reach[2:]):
            gpu.block(first, last - first + 1)
        library.run(job, blocks, threads)

    return work
