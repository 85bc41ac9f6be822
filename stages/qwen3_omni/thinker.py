"""Qwen3-Omni's thinker. Its talker reads the user's turns: text as embeddings, media as a middle layer's states."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from omni import InvalidRequest, StageContext, Task
from omni.engine import States
from stages.qwen.graph import Sources
from stages.qwen.handover import QWEN3_OPENING_ROWS
from stages.qwen.media import Sight, Sound
from stages.qwen.prompt import Rules, expand
from stages.qwen.thinker import Handover, OmniThinker

_CONVOLVED_SECONDS = 32  # at a time, at 6 MB each; it does not change the result
HEADER_TOKENS = 3  # <|im_start|>assistant\n


class Qwen3Thinker(OmniThinker):
    def __init__(self, context: StageContext, sources: Sources) -> None:
        self.ids = sources.talker.raw
        if sources.talker.speaks:
            self.output_layers = (sources.talker.own["accept_hidden_layer"],)
        encoders = modeling.Qwen3OmniMoeAudioEncoder, modeling.Qwen3OmniMoeVisionEncoder
        super().__init__(context, sources, *encoders, qk_norm=True, interleaved=True)

    def make_rules(self) -> Rules:
        config = self.config
        return Rules(
            config.audio_token_id,
            config.image_token_id,
            config.video_token_id,
            config.audio_start_token_id,
            config.audio_end_token_id,
            config.position_id_per_seconds,
            lambda frames: modeling._get_feat_extract_output_lengths(frames, config.audio_config.n_window),
            chunk=None,
        )

    def blank_frames(self, sound: Sound) -> int:
        """The encoder pads a short clip to the longest beside it, which changes it; a blank clip stands in for that."""
        blank = min(sound.longest, 2 * self.config.audio_config.n_window)
        return blank if blank > sound.frames else 0

    def hear(self, spectrogram: Tensor, sound: Sound) -> Tensor:
        self.ears.conv_chunksize = min(self.ears.conv_chunksize, _CONVOLVED_SECONDS)
        if not (blank := self.blank_frames(sound)):
            return super().hear(spectrogram, sound)
        lengths = torch.tensor([sound.frames, blank], device=spectrogram.device)
        heard = self.ears(torch.nn.functional.pad(spectrogram, (0, blank)), lengths).last_hidden_state
        return heard[: self.rules.audio_tokens(sound.frames)]

    def plan_handover(self, marked: list[int], media: Sequence[Sound | Sight], tokens: list[int]) -> Handover:
        if marked[-HEADER_TOKENS:-1] != [self.ids["im_start_token_id"], self.ids["assistant_token_id"]]:
            raise InvalidRequest(
                "this chat template adds text to the reply's start, so ask for text alone", "modalities"
            )
        own = torch.tensor(marked)[self._in_user_turns(marked)].tolist()
        if not own:
            raise InvalidRequest("speech needs a user message; add one, or ask for text alone", "messages")
        # The reference does not tell its talker that a video has sound. It then places that video like
        # text, unless a picture follows. The speech depends on this, so we do the same.
        silent = [i for i, part in enumerate(media) if isinstance(part, Sight) and part.sound is None]
        own += [self.ids["tts_pad_token_id"]] * QWEN3_OPENING_ROWS
        return Handover(self._in_user_turns(tokens), expand(own, media, self.rules, max(silent, default=0)).positions)

    def _in_user_turns(self, tokens: list[int]) -> Tensor:
        inside, mask = False, []
        for token, following in zip(tokens, [*tokens[1:], None], strict=True):
            inside = following == self.ids["user_token_id"] if token == self.ids["im_start_token_id"] else inside
            mask.append(inside)
        return torch.tensor(mask)

    def talker_rows(self, states: States, media: Tensor | None) -> Tensor:
        inner = states.layer_outputs[self.output_layers[0]]
        return states.x if media is None else states.x.index_copy(0, media, inner[media])

    def talker_tokens(self, task: Task) -> list[int]:
        speech = [self.ids[f"tts_{name}_token_id"] for name in ("bos", "eos", "pad")]
        return [*task.state.prompt[-HEADER_TOKENS:], *speech]
