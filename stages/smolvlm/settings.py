"""What a request may set for the vision stage."""

from typing import Any, Literal, TypedDict

from pydantic import Field

from omni import Sampling


class VisionSampling(Sampling):
    detail: Literal["auto", "low", "high"] = "auto"  # for a picture that names none
    max_frames: int = Field(8, ge=1, le=128)  # of one video


class EncodedImage(TypedDict):
    """An image, or one frame of a video."""

    grid: tuple[int, int]  # rows and columns of tiles; zeros if it is not split
    tiles: list[tuple[bytes, Any]]  # hashes and embeddings [tokens, width]; the last is of the whole image
