"""kokoro-onnx, in the peers' environment. For each text: the seconds to its first audio, to its last, and of it."""

import asyncio
import json
import os
import sys
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from kokoro_onnx import Kokoro


async def speak(kokoro: Kokoro, text: str) -> tuple[float, float, float]:
    began = time.perf_counter()
    chunks = [
        (time.perf_counter() - began, len(samples) / rate)
        async for samples, rate in kokoro.create_stream(text, "af_heart")
    ]
    return chunks[0][0], chunks[-1][0], sum(seconds for _, seconds in chunks)


if __name__ == "__main__":
    model = Kokoro(*sys.argv[1:])
    for line in sys.stdin:
        print(json.dumps(asyncio.run(speak(model, *json.loads(line)))), flush=True)
