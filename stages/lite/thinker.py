"""A text-only language model, which reads the listener's transcripts in place of the audio."""

from omni import InvalidRequest, Task
from omni.engine.thinker import Thinker
from omni.payload import Payload


class ChatThinker(Thinker):
    def prepare(self, task: Task, inputs: Payload) -> Payload:
        heard = iter(inputs.get("transcripts", ()))
        messages = []
        try:
            for turn in inputs["messages"]:
                parts = [part["text"] if part["type"] == "text" else next(heard) for part in turn["content"]]
                messages.append({"role": turn["role"], "content": "\n".join(filter(None, parts))})
        except (KeyError, TypeError, StopIteration):
            raise InvalidRequest("give messages as the request's `messages`, not among its inputs", "inputs") from None
        return self.begin(task, self.encode(messages))
