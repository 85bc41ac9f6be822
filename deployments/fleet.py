"""What concerns all of an application's replicas, whichever of them is asked."""

from collections.abc import Sequence
from typing import Any

import omni
from deployments.http.callers import Callers, Keyring
from deployments.http.models import Models
from deployments.http.sockets import Sockets
from deployments.openai.realtime.calls import Calls
from deployments.openai.store import TextStore


class Fleet:
    """A fleet of one. Under Serve, `_ask_all` reaches the other replicas too. All is asked for the present caller."""

    def __init__(self, pipelines: Sequence[omni.Pipeline], keyring: Keyring | None = None) -> None:
        self.models = Models(pipelines)
        self.callers = Callers(self.models.config.server, keyring or Keyring())
        self.sockets = Sockets(self.models, self.callers, lambda: self.leaving)
        self.calls = Calls(self.sockets, self._ask_until_known)
        self.transcripts = TextStore()
        self.histories = TextStore()  # apart, so that long conversations push out no spoken reply
        self.config_error: str | None = None  # why the last `user_config` was refused

    @property
    def leaving(self) -> bool:
        """Whether this replica is to stop once its work is done."""
        return False

    @property
    def delay(self) -> str | None:
        """What this replica is waiting for, before it can start."""
        return None

    async def answer(self, question: str, subject: Any = None) -> Any:
        """For this replica alone. None if the subject is not here."""
        match question:
            case "stats":
                return [pipeline.stats() for pipeline in self.models]
            case "cancel":
                return any([pipeline.cancel(subject) for pipeline in self.models]) or None  # noqa: C419
            case "offer":
                try:
                    return self.models.first.offer(*subject)
                except omni.InvalidRequest as error:  # as text, since another replica's exceptions are dropped
                    return str(error)
            case "recall":
                return {name: text for name in subject if (text := self.transcripts.get(name)) is not None}
            case "history":
                return self.histories.get(subject)
        return await self.calls.answer(question, *subject)

    async def _ask_all(self, question: str, subject: Any = None) -> list[Any]:
        """May include this replica's own answer, and lacks those that do not come in time."""
        return []

    async def _ask_until_known(self, question: str, subject: Any) -> Any:
        if (answer := await self.answer(question, subject)) is not None:
            return answer
        return next((each for each in await self._ask_all(question, subject) if each is not None), None)

    async def stats(self) -> dict[str, Any]:
        replicas = [*await self._ask_all("stats"), await self.answer("stats")]
        pipelines = {each["stages"][0]["pipeline"]: each for replica in replicas for each in replica}.values()
        totals = {key: sum(each[key] for each in pipelines) for key in ("requests", "waiting", "resumes")}
        problem = {"config_error": self.config_error} if self.config_error else {}
        return totals | {"stages": [stage for each in pipelines for stage in each["stages"]]} | problem

    async def cancel(self, request_id: str) -> bool:
        return bool(await self._ask_until_known("cancel", request_id))

    async def offer(self, request_id: str, values: dict[str, Any] | None) -> bool:
        answer = await self._ask_until_known("offer", (request_id, values))
        if isinstance(answer, str):
            raise omni.InvalidRequest(answer, "open")
        if answer is None and values is not None:  # trying again could send it twice
            raise omni.StageDied(
                f"no pipeline answers for request {request_id}; it has ended, or its server is leaving"
            )
        return answer is not False

    async def recall(self, audio_ids: list[str]) -> dict[str, str]:
        found: dict[str, str] = await self.answer("recall", audio_ids)
        if missing := [name for name in audio_ids if name not in found]:
            for answer in await self._ask_all("recall", missing):
                found |= answer
        return found

    async def history(self, response_id: str) -> str | None:
        history: str | None = await self._ask_until_known("history", response_id)
        return history
