"""The default microphone and speakers, through sounddevice."""

import queue
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from omni.errors import ConfigError
from omni.media.playback import Player

_BLOCK_SAMPLES = 2048  # written to the speakers at a time, so that Ctrl-C waits for no more
_BLOCKS_A_SECOND = 10  # from the microphone
_MAX_WAITING_SECONDS = 600
_SILENT_SECONDS = 5


def check_device(kind: Literal["input", "output"]) -> None:
    """Raises ConfigError with what the user must do to have one."""
    try:
        import sounddevice
    except ImportError:
        raise ConfigError("install ray-omni with the extra [audio]") from None
    except OSError:
        raise ConfigError("install the PortAudio library, such as Debian's libportaudio2") from None
    if not any(device[f"max_{kind}_channels"] for device in sounddevice.query_devices()):
        raise ConfigError("connect a microphone" if kind == "input" else "connect a sound device")


def record() -> Iterator[tuple[NDArray[np.float32], int]]:
    """Blocks of mono samples with their rate, until it is closed. They wait for a reader that falls behind."""
    import sounddevice

    blocks: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def keep(data: Any, *_: object) -> None:
        blocks.put(bytes(data))

    try:
        rate = int(sounddevice.query_devices(kind="input")["default_samplerate"])
        with sounddevice.RawInputStream(rate, rate // _BLOCKS_A_SECOND, channels=1, dtype="float32", callback=keep):
            while blocks.qsize() < _MAX_WAITING_SECONDS * _BLOCKS_A_SECOND:
                yield np.frombuffer(blocks.get(timeout=_SILENT_SECONDS), np.float32), rate
    except (sounddevice.PortAudioError, queue.Empty) as error:
        problem = str(error) or f"nothing came for {_SILENT_SECONDS} s"
        raise ConfigError(f"the microphone cannot be read ({problem}); check the default sound device") from None
    raise ConfigError(f"the listener is {_MAX_WAITING_SECONDS} s behind the microphone; choose a smaller one")


class Speaker:
    """Plays one reply. A thread writes to the device, since its full buffer must not hold up the text."""

    def __init__(self) -> None:
        self._output: Any = None
        self._error: Exception | None = None
        self._writer = ThreadPoolExecutor(1)
        self.player = Player(buffer=0)

    def play(self, samples: NDArray[np.float32], rate: int) -> None:
        self.player.add(time.monotonic(), len(samples) / rate)
        for start in range(0, len(samples), _BLOCK_SAMPLES):
            self._writer.submit(self._write, samples[start : start + _BLOCK_SAMPLES].tobytes(), rate)

    def _write(self, block: bytes, rate: int) -> None:
        import sounddevice

        if self._error:
            return
        try:
            if self._output is None:
                self._output = sounddevice.RawOutputStream(rate, channels=1, dtype="float32")
                self._output.start()
            self._output.write(block)
        except sounddevice.PortAudioError as error:
            self._error = error

    def finish(self) -> str | None:
        """Waits until all has been played. Returns a warning if it could not be."""
        self._writer.submit(lambda: None).result()  # Ctrl-C interrupts this safely, unlike a thread's join
        if self._error:
            return f"the reply could not be played ({self._error}); check the default sound device"
        if self._output:
            self._output.stop()
        return None

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)
        if self._output:
            self._output.close()
