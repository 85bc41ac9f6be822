"""The adapters that a thinker's requests may name."""

import contextlib
import re
import threading
from collections.abc import Collection
from pathlib import Path

from cachetools import LRUCache

from omni.engine.model import lora
from omni.engine.model.decoder import Decoder
from omni.engine.model.linear import Adapter
from omni.errors import quote
from omni.models import hub
from omni.models.settings import MAX_ADAPTERS

_LAYER = re.compile(r"model\.(?:text_model\.)?layers\.(\d+)\.(?:self_attn|mlp)\.(\w+)_proj\.weight")


class Adapters:
    """Each is read when it is first asked for, and again once its file has changed. Any thread may ask."""

    def __init__(self, decoder: Decoder, base: str | None) -> None:
        """`base` is the model's hub id, if it has one."""
        self._decoder = decoder
        self._base = base
        self._loaded: LRUCache[str, tuple[Path, Adapter]] = LRUCache(MAX_ADAPTERS)
        self._lock = threading.Lock()

    def get(self, source: str) -> Adapter:
        with self._lock:
            folder, adapter = self._loaded.get(source) or (hub.fetch_adapter(source), None)
            with contextlib.suppress(FileNotFoundError):  # one that is loaded outlives its file
                stat = (folder / hub.ADAPTER_WEIGHTS).stat()
                key = repr((source, stat.st_mtime_ns, stat.st_size)).encode()
                if adapter is None or adapter.key != key:
                    adapter = self._read(folder, key)
            assert adapter
            self._loaded[source] = folder, adapter
            return adapter

    def keep_only(self, sources: Collection[str]) -> None:
        """A running request holds on to its own."""
        with self._lock:
            for source in self._loaded.keys() - sources:
                del self._loaded[source]

    def _read(self, folder: Path, key: bytes) -> Adapter:
        self._check_base(folder)
        decoder = self._decoder
        updates = {}
        for name, update in lora.read(folder).items():
            if isinstance(update, lora.Update) and update.magnitude is None and not update.up.any():
                continue  # a listed q_proj also matches the talker and the encoders, which training may never reach
            found = _LAYER.fullmatch(name)
            if found and int(found[1]) >= len(decoder.layers):
                raise lora.refusal(folder, f"was made for another base: this one has no {quote(name)}")
            shape = decoder.shape_of(int(found[1]), found[2]) if found else None
            is_dora = isinstance(update, lora.Update) and update.magnitude is not None
            if is_dora or not (found and shape and isinstance(update, lora.Update)):
                what = "DoRA" if is_dora else f"a change to {quote(name)}"
                raise lora.refusal(folder, f"has {what}, which cannot be chosen by request; make it thinker.model")
            if update.shape != shape:
                raise lora.refusal(folder, f"was made for another base: {name} is {shape} here, not {update.shape}")
            updates[int(found[1]), found[2]] = update
        return decoder.adapter(key, updates)

    def _check_base(self, folder: Path) -> None:
        """Shapes do not tell a model from its tuned sibling. Mirrors differ only in the owner."""
        theirs = str(hub.read_json(folder / hub.ADAPTER_CONFIG).get("base_model_name_or_path") or "")
        on_hub = self._base and re.fullmatch(r"\w[\w.-]*/[\w.-]+", theirs) and not Path(theirs).is_dir()
        if on_hub and theirs.split("/")[1].lower() != str(self._base).split("/")[-1].lower():
            raise lora.refusal(folder, f"was made for {theirs}, not {self._base}; serve that as thinker.model")
