"""What concerns all of an application's pipelines, whichever of them is asked."""

from typing import Any

import omni
from deployments.openai.store import TextStore


class Fleet:
    """A fleet of one. Under Serve, `_ask_all` reaches the other replicas too."""

    def __init__(self, pipeline: omni.Pipeline) -> None:
        self.transcripts = TextStore()
        self.histories = TextStore()  # apart, so that long conversations push out no spoken reply
        self._pipeline = pipeline

    @property
    def leaving(self) -> bool:
        """Whether this pipeline is to stop once its work is done."""
        return False

    @property
    def delay(self) -> str | None:
        """What this pipeline is waiting for, before it can start."""
        return None

    def answer(self, question: str, subject: Any = None) -> Any:
        """For this pipeline alone."""
        if question == "stats":
            return self._pipeline.stats()
        if question == "cancel":
            return self._pipeline.cancel(subject)
        if question == "offer":
            try:
                return self._pipeline.offer(*subject)
            except omni.InvalidRequest as error:  # as text, since another replica's exceptions are dropped
                return str(error)
        kept = self.histories if question == "history" else self.transcripts
        return {name: text for name in subject if (text := kept.get(name)) is not None}

    async def _ask_all(self, question: str, subject: Any = None) -> list[Any]:
        """May include this pipeline's own answer, and lacks those that do not come in time."""
        return []

    async def stats(self) -> dict[str, Any]:
        answers = [*await self._ask_all("stats"), self.answer("stats")]
        by_pipeline = {answer["stages"][0]["pipeline"]: answer for answer in answers}.values()
        totals = {key: sum(answer[key] for answer in by_pipeline) for key in ("requests", "waiting", "resumes")}
        return totals | {"stages": [stage for answer in by_pipeline for stage in answer["stages"]]}

    async def cancel(self, request_id: str) -> bool:
        return self.answer("cancel", request_id) or any(await self._ask_all("cancel", request_id))

    async def offer(self, request_id: str, values: dict[str, Any] | None) -> bool:
        answer = self.answer("offer", (request_id, values))
        if answer is None:
            answers = await self._ask_all("offer", (request_id, values))
            answer = next((each for each in answers if each is not None), None)
        if isinstance(answer, str):
            raise omni.InvalidRequest(answer, "open")
        if answer is None and values is not None:  # trying again could send it twice
            raise omni.StageDied(
                f"no pipeline answers for request {request_id}; it has ended, or its server is leaving"
            )
        return answer is not False

    async def recall(self, audio_ids: list[str]) -> dict[str, str]:
        return await self._find("recall", audio_ids)

    async def history(self, response_id: str) -> str | None:
        return (await self._find("history", [response_id])).get(response_id)

    async def _find(self, question: str, names: list[str]) -> dict[str, str]:
        found: dict[str, str] = self.answer(question, names)
        if missing := [name for name in names if name not in found]:
            for answer in await self._ask_all(question, missing):
                found |= answer
        return found
