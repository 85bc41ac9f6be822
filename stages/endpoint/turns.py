"""A conversation in the order that chat APIs insist on, which a live one does not keep."""

from typing import Any

ChatMessage = dict[str, Any]

NO_RESULT = "The tool has not returned a result yet."
CONTINUE = "Continue."


def in_order(messages: list[ChatMessage]) -> list[ChatMessage]:
    """OpenAI refuses a call that its result does not directly follow, and a result with no call.

    llama.cpp takes an assistant's last message for a text to complete.
    """
    ordered: list[ChatMessage] = []
    awaited: list[ChatMessage] = []  # results still to be filled in, the latest turn's first, since ids may repeat
    for message in messages:
        if message["role"] != "tool":
            calls = message.get("tool_calls", ())
            results = [{"role": "tool", "tool_call_id": call["id"], "content": NO_RESULT} for call in calls]
            ordered += [message, *results]
            awaited[:0] = results
        elif (at := _index_of(message.get("tool_call_id"), awaited)) is not None:
            awaited.pop(at).update(message)
        else:
            ordered.append({"role": "user", "content": f"A tool returned: {message['content']}"})
    if ordered and ordered[-1]["role"] == "assistant":
        ordered.append({"role": "user", "content": CONTINUE})
    return ordered


def _index_of(call_id: str | None, awaited: list[ChatMessage]) -> int | None:
    return next((at for at, result in enumerate(awaited) if call_id in (None, result["tool_call_id"])), None)
