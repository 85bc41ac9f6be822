"""The smallest tensor model: bytes in, the same bytes out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import omni


@omni.stage(
    inputs={
        "input_text": omni.Port("bytes", (-1,)),
        "streaming": omni.Port("bool", (1,), optional=True),
        "custom": omni.Port("bytes", (-1,), optional=True),
    },
    outputs={"output_text": omni.Port("bytes", (-1,))},
)
def echo(
    input_text: NDArray[Any], streaming: NDArray[np.bool_] | None = None, custom: NDArray[Any] | None = None
) -> Iterator[NDArray[Any]]:
    """`custom` is there to show an optional input, and changes nothing."""
    if streaming is None or not streaming[0]:
        yield input_text
        return
    for text in input_text:
        for byte in text:
            yield np.array([bytes([byte])], object)


graph = omni.Graph([echo])
