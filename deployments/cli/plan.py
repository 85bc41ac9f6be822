"""`omni plan`."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

import omni
from deployments.cli.options import PipelineOptions
from omni.errors import DoesNotFit, printable, quote
from omni.models.gpu import gpu_memory
from omni.runtime import fit

MAX_GPUS = 64
MAX_GB = 4096


def print_plan(options: PipelineOptions, gpus: str | None) -> None:
    memory = gpu_memory() if gpus is None else _memory(gpus)
    graph, config = options.load()
    smallest = min(memory, default=0)
    if not memory:
        print("This machine has no GPU. To plan for some, name them, such as --gpus 24,24.")
    elif smallest < max(memory):
        print("Ray gives a stage any free GPU, so each counts as the smallest.")
    try:
        placed = fit.lay_out(graph, config, len(memory), smallest)
        if (count := fit.at_once(placed)) == 0:
            raise DoesNotFit("the weights fit, but leave no room for one reply of the default length")
    except DoesNotFit as error:
        raise fit.advised(error, graph, config, len(memory), smallest) from None
    table = Table("Stage", "GPU", "Share", "Weights", "KV cache", "Replies", box=None, pad_edge=False)
    for (name, replica, rank), gpu, share, weights, cache, replies in placed:
        label = name
        if config.stage(name).replicas > 1:
            label += f", replica {replica}"
        if config.stage(name).tensor_parallel > 1:
            label += f", rank {rank}"
        where = ["CPU", ""] if gpu is None else [str(gpu), f"{share:.2f}"]
        held = [] if replies is None else [f"{cache / 1e9:.1f} GB", str(replies)]
        table.add_row(Text(printable(label)), *where, f"{weights / 1e9:.1f} GB" if weights else "", *held)
    Console().print(table)
    if count is not None:
        verb = "speak" if "audio" in graph.outputs else "be answered"
        print(f"{count} can {verb} at once, with replies of the default length. Sizes are estimates.")


def _memory(text: str) -> list[int]:
    try:
        sizes = [float(part.strip().lower().removesuffix("gb")) for part in text.split(",")]
    except ValueError:
        sizes = []
    if not (0 < len(sizes) <= MAX_GPUS and all(1 <= size <= MAX_GB for size in sizes)):
        wanted = f"up to {MAX_GPUS} cards' memory, each 1 to {MAX_GB} GB, such as 24,24"
        raise omni.ConfigError(f"--gpus takes {wanted}, not {quote(text)}")
    return [int(size * fit.GB) for size in sizes]
