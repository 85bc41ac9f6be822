"""/audio/voices: the list, and uploads, which clients of vLLM-Omni and of OpenAI can both read."""

import asyncio
import json
import time
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field, Json, StringConstraints
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

import omni
from deployments.http.bodies import Strict, read_body, read_form, validated
from deployments.http.models import Models, speaks
from omni.config import MAX_REF_TEXT
from omni.errors import quote
from omni.graph.voice_folder import RATE, VoiceFolder
from omni.graph.voices import REFERENCE, uploads
from omni.media.voice import MAX_MB, decode_voice
from omni.types.request import Embedding

_LISTED = ("name", "speaker_description", "created_at")  # the rest, such as the consent, is for the uploader alone


class _Upload(Strict):
    type: Literal["audio_sample"] | None = None  # OpenAI's other kind is made from a prompt
    name: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^\w[\w .-]{0,63}$")]
    consent: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1024)]
    ref_text: str | None = Field(None, max_length=MAX_REF_TEXT)
    speaker_description: str | None = Field(None, max_length=1024)
    speaker_embedding: Json[Embedding] | None = None


def _clones(graph: omni.Graph) -> bool:
    return REFERENCE in graph.inputs


def _folder(pipeline: omni.Pipeline) -> VoiceFolder:
    if not _clones(pipeline.graph):
        raise omni.InvalidRequest(
            f"{pipeline.config.served_name} does not clone voices{pipeline.graph.hint(REFERENCE)}"
        )
    if not (found := uploads(pipeline.graph, pipeline.config)):
        raise HTTPException(403, "uploads are off; set server.voices_folder to allow them")
    return found


def routes(models: Models) -> APIRouter:
    router = APIRouter(prefix="/audio/voices")

    @router.get("")
    async def voices(model: str | None = None) -> Response:
        pipeline = models.choose(model, speaks)
        graph = pipeline.graph
        config = pipeline.config
        store = uploads(graph, config)
        uploaded = await asyncio.to_thread(store.details) if store else []
        built_in = [name for name in graph.voices if name not in config.voices.values()]
        names = {"default", *built_in, *config.voices, *(details["name"] for details in uploaded)}
        listed = [{key: details[key] for key in _LISTED if key in details} for details in uploaded]
        return JSONResponse({"voices": sorted(names), "uploaded_voices": listed})

    @router.post("")
    async def upload(http: Request, model: str | None = None) -> Response:
        pipeline = models.choose(model, _clones)
        graph = pipeline.graph
        config = pipeline.config
        store = _folder(pipeline)
        body = await read_body(http, MAX_MB + 1, f"send a clip of up to {MAX_MB} MB")
        form = dict(await read_form(http, body, "audio_sample"))
        sample = form.pop("audio_sample", None)
        fields = validated(_Upload, {key: value for key, value in form.items() if value != "" or key == "consent"})
        if fields.name.lower() in map(str.lower, ["default", *graph.voices, *config.voices]):
            raise omni.InvalidRequest(f"the voice {quote(fields.name)} is the config's; choose another name", "name")
        details = fields.model_dump(exclude={"type", "speaker_embedding"}, exclude_none=True)
        details["created_at"] = int(time.time())
        reference: dict[str, Any]
        if isinstance(sample, UploadFile) and fields.speaker_embedding is None:
            data = await sample.read()
            tensors = {"samples": await asyncio.to_thread(decode_voice, data, RATE, "audio_sample")}
            reference = {"audio": tensors | {"sample_rate": RATE}, "text": fields.ref_text}
            kind = (sample.content_type or "application/octet-stream")[:128]
            details |= {"file_size": len(data), "mime_type": kind, "embedding_source": "audio", "embedding_dim": None}
        elif not sample and (values := fields.speaker_embedding):
            reference = tensors = {"embedding": np.array(values, np.float32)}
            details |= {"file_size": len(json.dumps(values)), "mime_type": "application/json"}
            details |= {"embedding_source": "direct", "embedding_dim": len(values)}
        else:
            raise omni.InvalidRequest("send either the file audio_sample or speaker_embedding", "audio_sample")
        # The model refuses now what it could not use, and has the voice ready for its first request.
        encoder = next(name for name, spec in graph.stages.items() if REFERENCE in spec.inputs)
        await pipeline.agenerate(stage=encoder, chunks=[{REFERENCE: reference}])
        await asyncio.to_thread(store.write, details, tensors)
        as_openai = {"object": "audio.voice", "type": "audio_sample", "id": fields.name, "name": fields.name}
        return JSONResponse({"success": True, "voice": details, "created_at": details["created_at"]} | as_openai)

    @router.delete("/{name:path}")
    async def delete(name: str) -> Response:
        if not await asyncio.to_thread(_folder(models.choose(None, _clones)).delete, name):
            raise HTTPException(404, f"no uploaded voice is named {quote(name)}")
        return JSONResponse({"success": True, "message": f"the voice {quote(name)} was deleted"})

    return router
