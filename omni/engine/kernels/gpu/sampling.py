"""The noise that makes an argmax a draw."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def gumbel(seeds, hot, out, count, STREAM: tl.constexpr, TILE: tl.constexpr):
    """Grid: draws x tiles of columns. See `Kernels.gumbel`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    place = columns.to(tl.uint64) + ((STREAM << 32) + 1)
    z = tl.load(seeds + row).to(tl.uint64) + place * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    uniform = ((z >> 41).to(tl.float32) + 0.5) / (1 << 23)
    noise = tl.where(tl.load(hot + row), -tl.log(-tl.log(uniform)), 0)
    tl.store(out + row * count + columns, noise, columns < count)
