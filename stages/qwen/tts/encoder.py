"""A clip of a voice to its x-vector and, for cloning in context, its frames of codes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from transformers import MimiConfig, MimiModel
from transformers.audio_utils import mel_filter_bank
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet, Qwen2_5OmniDiTConfig

from omni import InvalidRequest, Payload, Stage, StageContext, Task
from omni.engine import set_up_torch
from omni.media import VoiceCache
from stages.qwen.codec import SAMPLE_RATE
from stages.qwen.tts.checkpoint import TTSCheckpoint

_FFT = 1024
_HOP = 256
_MELS = 128
# What a released speaker_encoder_config leaves to its class.
_ECAPA: dict[str, Any] = {
    "mel_dim": _MELS, "enc_channels": [512, 512, 512, 512, 1536], "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1], "enc_attention_channels": 128, "enc_res2net_scale": 8, "enc_se_channels": 128,
}  # fmt: skip
_MIMI_NAMES = {"encoder.": "encoder.encoder_seanet.", "quantizer.": "quantizer."}
_MIMI_NAMES |= {f"{part}.": f"encoder.{part}." for part in ("encoder_transformer", "downsample")}


class VoiceEncoder(Stage[None]):
    def __init__(self, context: StageContext, checkpoint: TTSCheckpoint) -> None:
        super().__init__(context)
        self.device, _ = set_up_torch(context)
        self.groups = checkpoint.talker["num_code_groups"]
        self.width = checkpoint.talker["hidden_size"]

        def mimi() -> Any:
            stated = checkpoint.codec["encoder_config"]
            # The reference's attention ignores the window, which would change the codes after 10 s.
            model = MimiModel._from_config(MimiConfig(**stated | {"sliding_window": 1 << 20}))
            model.decoder = None
            return model

        weights = checkpoint.weights(self.device, "encoder").renamed(_MIMI_NAMES)
        self.mimi = weights.module(mimi, "", torch.float32)
        config = Qwen2_5OmniDiTConfig(**_ECAPA | checkpoint.raw["speaker_encoder_config"])
        weights = checkpoint.weights(self.device, "speaker_encoder")
        self.ecapa = weights.module(lambda: ECAPA_TimeDelayNet(config), "", torch.float32)
        weights.check_all_used()
        filters = mel_filter_bank(_FFT // 2 + 1, _MELS, 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney")
        self._filters = torch.from_numpy(filters).float().to(self.device)  # [bins, mels]
        self._voices = VoiceCache(SAMPLE_RATE, self._encode)  # up to 56 KB each
        self._encodings = 0

    def prepare(self, task: Task[None], inputs: Payload) -> Payload:
        reference = inputs["voice_reference"]
        if "embedding" in reference:
            x_vector = np.asarray(reference["embedding"], np.float32)
            if x_vector.shape != (self.width,) or not np.isfinite(x_vector).all():
                raise InvalidRequest(f"speaker_embedding must be {self.width} finite numbers", "speaker_embedding")
            return {"given": {"x_vector": x_vector}}
        given = {"text": reference.get("text"), "transcribed": bool(reference.get("transcribed"))}
        return {"given": given, "clip": self._voices.prepare(reference.get("audio"), task.cache_salt)}

    def step(self, batch: Sequence[Task[None]]) -> None:
        (task,) = batch
        prepared = task.inbox[0]
        encoded = self._voices.get(prepared["clip"]) if "clip" in prepared else {}
        task.emit(voiceprint=encoded | prepared["given"])
        task.finish()

    @torch.inference_mode()
    def _encode(self, clip: NDArray[np.float32]) -> Payload:
        samples = torch.tensor(clip, device=self.device)
        codes = self.mimi.encode(samples[None, None], num_quantizers=self.groups).audio_codes[0].T
        self._encodings += 1
        return {"x_vector": self._x_vector(samples).cpu().numpy(), "codes": codes.cpu().numpy()}

    def _x_vector(self, samples: Tensor) -> Tensor:
        padded = F.pad(samples[None], ((_FFT - _HOP) // 2,) * 2, "reflect")
        window = torch.hann_window(_FFT, device=self.device)
        spectrum = torch.view_as_real(torch.stft(padded, _FFT, _HOP, window=window, center=False, return_complex=True))
        mels = (spectrum.square().sum(3) + 1e-9).sqrt().mT @ self._filters  # [1, time, mels]
        return self.ecapa(mels.clamp(min=1e-5).log())[0]

    def stats(self) -> dict[str, Any]:
        return {"device": str(self.device), "voices_encoded": self._encodings}
