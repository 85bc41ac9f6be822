"""In real kernels."""

import json
import queue
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import run_kernel
from nbclient import NotebookClient

from tests.support import free_port

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
SHOWS = {"1": "is Paris", "2": "image/png", "3": "Madrid", "4": "is Paris", "5": "of which media", "6": "It be Paris"}
SHOWS |= {"7": " s London"}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_from_top_to_bottom(path, monkeypatch):
    monkeypatch.setenv("OMNI_PORT", str(free_port()))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": path.parent}}).execute()
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert SHOWS[path.name[0]] in shown
    assert "<audio" in shown


def test_starting_twice_and_interrupting():
    start = "import omni, psutil\npipe = omni.Pipeline('tests.toys:graph')"
    family = "psutil.Process().children(True)"
    count = f"sum(p.status() != 'zombie' and 'StageActor' in ' '.join(p.cmdline()) for p in {family}), 'actors'"
    with run_kernel(cwd=str(ROOT)) as kernel:

        def run(code, interrupt_at=None):
            messages = queue.SimpleQueue()

            def seen(message):
                nonlocal interrupt_at
                messages.put(text := json.dumps(message["content"]))
                if interrupt_at and interrupt_at in text and message["msg_type"] != "execute_input":
                    interrupt_at = kernel.parent.interrupt_kernel() and None

            kernel.execute_interactive(code, output_hook=seen, timeout=120, stop_on_error=False)
            return [messages.get() for _ in range(messages.qsize())]

        run(start)
        run(start)
        assert "(3, 'actors')" in "".join(run(count))
        updates = run("pipe.stream('100000 0.02')", interrupt_at="20 21")
        assert sum("0 1 " in update for update in updates) > 2
        assert "Interrupted" in "".join(updates)
        run("for event in pipe.stream('100000 0.02'): print(event.index, flush=True)", interrupt_at="20")
        assert "(0, '0 1 ')" in "".join(
            run("import time; time.sleep(1); pipe.stats()['requests'], pipe.generate('2').text")
        )
        run("pipe.close()")
