"""The noise that makes an argmax a draw."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def gumbel(seeds, out, count, STREAM: tl.constexpr, TILE: tl.constexpr):
    """Grid: draws x tiles of columns. See `gumbel_noise`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    place = (columns // 2).to(tl.uint64) + ((STREAM << 32) + 1)
    z = tl.load(seeds + row).to(tl.uint64) + place * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    signed = tl.where(columns % 2 == 0, z, z >> 32).to(tl.int32) >> 9
    uniform = (signed.to(tl.float32) + ((1 << 22) + 0.5)) / (1 << 23)
    tl.store(out + row * count + columns, -tl.log(-tl.log(uniform)), columns < count)
