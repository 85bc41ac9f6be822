"""What a transcript says about the turn: whether it is speech, whether it interrupts a reply, and how it ends."""

import enum
import re

# Whisper describes sounds in brackets or stars, and writes these words for breath and coughs.
_SOUND = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|\*[^*]*\*|♪[^♪]*♪")
_COUGH = re.compile(r"a+h+e+m+|coughs?|coughing|you|p+f+t*|ugh+|ha(ha)*|heh+")
_HESITATION = re.compile(r"u+[hm]+|e+r+m*|e+h+m*|a+h+|h+m+|m+|euh+|ähm?|嗯+")
_HUM = re.compile(r"[mhn]+|[aeu]?[mh]+[aeu]?[mh]+|aha|uhuh")  # "mhm", in the spellings that it gets
# What a hum may be mistaken for. These are real words too, so they only keep a reply going.
_MUMBLE = re.compile(r"[mhnaeou]+|him|i'm")
_BACKCHANNEL = re.compile(
    r"\b(i see|i know|got it|gotcha|go on|go ahead|all right|alright|thank you|thanks"
    r"|(that )?makes sense|of course|fair enough"
    r"|(that's )?(right|true|good|great|nice|cool|interesting)|sounds good|y[ea]+[hyp]?|yes|yup|okay|ok|o k|kay"
    r"|perfect|awesome|correct|understood|excellent|amazing|wonderful|lovely|fine|agreed|definitely"
    r"|sure|wow|exactly|indeed|totally|absolutely|really|and|so|the|bye|ja|oui|sí|si|sim|da|да|ага|угу|genau|vale"
    r"|d'accord|好|好的|对+|哦|はい|うん|네)\b"
)
# Whisper's guess at one syllable is often wrong, so a short word alone stops a reply only if it is one of these.
_OBJECTIONS = re.compile(
    r"no+|nope|nah|stop|wait|hold|hey|hi|what|why|how|who|when|help|hush|sh+|skip|next|back|slow|more|less|quit|exit"
    r"|end|done|mute|oops|non|nee|nein|halt|para|alto|停|不"
)
_SHORT = 4  # letters
# No English sentence ends on these...
_OPEN = re.compile(r"a|an|the|and|or|but|because|if|my|your|our|their|than|whether|although|unless|i|very|every")
# ...and a statement seldom does on these, though a question may: "What is it for?"
_LOOSE = re.compile(r"to|of|for|with|at|from|about|into|is|are|was|were|like|so|then|that|which|when|where|i'm|it's")
_CLAUSE = re.compile(r"(if|when|because|although|while|since|after|before|unless) (i|you|we|he|she|it|they|the|my)\b")
_STOPS = ".!?。！？…,;:-–— "


class TurnEnding(enum.Enum):
    FINISHED = enum.auto()
    UNSURE = enum.auto()
    UNFINISHED = enum.auto()


# The silence that ends a turn, by how it ends and by the eagerness. None is for a turn with no transcript.
SILENCE_MS = {
    TurnEnding.FINISHED: {"high": 320, "medium": 500, "auto": 500, "low": 1000},
    TurnEnding.UNSURE: {"high": 1000, "medium": 1500, "auto": 1500, "low": 3000},
    TurnEnding.UNFINISHED: {"high": 2000, "medium": 4000, "auto": 4000, "low": 8000},
    None: {"high": 600, "medium": 1000, "auto": 1000, "low": 2000},
}


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+(?:'[^\W_]+)*", _SOUND.sub(" ", text).lower().replace("’", "'"))


def is_speech(text: str, after_question: bool) -> bool:
    """Whether there is anything to reply to. A hum is an answer only after a question."""
    words = [word for word in _words(text) if not _COUGH.fullmatch(word)]
    if after_question and words and not _HESITATION.fullmatch("".join(words)):
        return True
    return any(not (_HESITATION.fullmatch(word) or _HUM.fullmatch(word)) for word in words)


def is_interruption(text: str, mid_word: bool = False) -> bool:
    """Whether this is more than a backchannel such as "mhm". With `mid_word`, the last word is only a guess."""
    words = _words(text)
    if mid_word and len(words) < 3:
        words = words[:-1]
    rest = _BACKCHANNEL.sub(" ", " ".join(words)).split()
    farewell = "bye" in words and len(words) > 1  # alone, it is what Whisper makes of a breath
    if farewell or words == ["huh"] or any(word.isdigit() or _OBJECTIONS.fullmatch(word) for word in rest):
        return True
    if len(rest) == 1 and len(rest[0].encode()) <= _SHORT:  # in bytes, since two Chinese characters are a word
        return False
    rest = [word for word in rest if not any(kind.fullmatch(word) for kind in (_COUGH, _HESITATION, _MUMBLE))]
    return len("".join(rest).encode()) > 2


def ending(text: str) -> TurnEnding | None:
    """None if the wording does not tell."""
    words = _words(text)
    text = _SOUND.sub(" ", text).strip()
    if not words:
        return None
    last = words[-1]
    question = text.endswith("?")
    if text.endswith(("...", "…", ",", "-", "–", "—", ":", "，")) or _HESITATION.fullmatch(last):
        return TurnEnding.UNFINISHED
    if _OPEN.fullmatch(last):
        capital = len(last) == 1 and text.rstrip(_STOPS)[-1:].isupper()  # "Plan A" and "Who am I?" are whole
        return TurnEnding.UNSURE if capital else TurnEnding.UNFINISHED
    sentence = last_sentence(text)
    if not question and _CLAUSE.match(sentence.lower()) and "," not in sentence:
        return TurnEnding.UNSURE
    return TurnEnding.UNSURE if not question and _LOOSE.fullmatch(last) else None


def last_sentence(text: str) -> str:
    """Without its closing mark, which Whisper adds to unfinished sentences too."""
    return re.split(r"(?<=[.!?])\s+", _SOUND.sub(" ", text).strip().rstrip(_STOPS))[-1]
