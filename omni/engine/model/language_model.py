"""Load a thinker's embeddings, decoder and head, and those of the model that drafts for it."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig

from omni.engine.kernels.base import Kernels
from omni.engine.model.decoder import Decoder
from omni.engine.model.follower import load_decoder
from omni.engine.model.linear import Linear
from omni.engine.model.weights import Weights
from omni.engine.quantization.quantized import Kind, quantize
from omni.errors import ConfigError
from omni.graph.protocol import StageContext
from omni.models import hub
from omni.models.architectures import MULTIMODAL, check_supported
from omni.models.settings import ThinkerSettings
from omni.models.sizes import decoder_parameters

# The sizes for which `auto` makes a copy. Below them weights stay in the processor's cache; above, memory is dear.
_COPIED_PARAMETERS = range(50_000_000, 2_000_000_000)
_PADDING = 1024  # tokens by which the vocabularies of one family's sizes may differ
_LANGUAGE_MODEL = {"language_model.": "", "model.language_model.": "model.", "lm_head.": "lm_head."}  # in either layout
_TABLE = "model.embed_tokens.weight"


class LanguageModel(NamedTuple):
    table: Tensor
    decoder: Decoder
    head: Linear


def read_language_model(folder: Path, device: torch.device) -> tuple[Any, Weights]:
    """Its config and weights. Of a checkpoint that also sees, the rest is left out."""
    config = AutoConfig.from_pretrained(folder)
    weights = Weights(folder, device)
    if config.model_type not in MULTIMODAL:
        return config, weights
    config.text_config.tie_word_embeddings |= bool(config.tie_word_embeddings)
    return config.text_config, weights.renamed(_LANGUAGE_MODEL)


def load_models(
    context: StageContext, folder: Path, config: Any, weights: Weights, kernels: Kernels, flags: dict[str, Any]
) -> tuple[LanguageModel, LanguageModel | None]:
    """The thinker, which takes all that is left of `weights`, and its draft model. A copy shares its table."""
    settings = context.settings(ThinkerSettings)
    table = weights.take(_TABLE)
    again = weights.copy()
    # The head chooses the token, and suffers most from 4 bits.
    head = _head(config, weights, table, kernels, "int8" if settings.quantize else None)
    decoder = load_decoder(context, config, weights, kernels, **flags)
    weights.check_all_used()
    thinker = _checked(LanguageModel(table, decoder, head))

    name = settings.draft_model
    if name and (draft_folder := hub.fetch_checkpoint(name)).resolve() != folder.resolve():
        return thinker, _other_model(context, draft_folder, kernels, thinker)
    if not (name or _copy_pays(settings, config, decoder)):
        return thinker, None
    if decoder.ranks:
        raise ConfigError(f"a thinker with tensor_parallel cannot be its own draft; change {context.name}.draft")
    copy = Decoder(config, again, kernels, quantization=lambda layer: "int4", **flags)
    return thinker, _checked(LanguageModel(table, copy, _head(config, again, table, kernels, "int4")))


def _copy_pays(settings: ThinkerSettings, config: Any, decoder: Decoder) -> bool:
    """Only where a step is bound by reading 16-bit weights, and kernels for 4 bits are not bound by arithmetic."""
    plain = not (decoder.dimensions.formats or decoder.dimensions.experts or decoder.ranks or decoder.is_recurrent)
    sized = decoder_parameters(config.to_dict()) in _COPIED_PARAMETERS
    return settings.draft == "auto" and decoder.kernels.multiplies_integers and plain and sized


def _other_model(context: StageContext, folder: Path, kernels: Kernels, thinker: LanguageModel) -> LanguageModel:
    check_supported(str(context.settings(ThinkerSettings).draft), hub.read_json(folder / "config.json"))
    config, weights = read_language_model(folder, kernels.device)
    if abs(config.vocab_size - thinker.head.outputs) > _PADDING:
        sizes = f"{config.vocab_size} tokens, and the thinker {thinker.head.outputs}"
        raise ConfigError(f"the model of {context.name}.draft has {sizes}; choose one with the same tokenizer")
    table = weights.take(_TABLE)
    head = _head(config, weights, table, kernels, "int8")
    decoder = Decoder(config, weights, kernels, quantization=lambda layer: "int8")
    if decoder.is_recurrent:
        raise ConfigError(f"a linear-attention layer cannot take back a draft; choose another {context.name}.draft")
    decoder.context_length = thinker.decoder.context_length  # past its own it only guesses badly
    return _checked(LanguageModel(F.pad(table, (0, 0, 0, len(thinker.table) - len(table))), decoder, head))


def _head(config: Any, weights: Weights, table: Tensor, kernels: Kernels, quantization: Kind | None) -> Linear:
    stored = "lm_head.weight" in weights or weights.is_quantized("lm_head")
    tied = getattr(config, "tie_word_embeddings", False) and not stored
    matrix = table if tied else weights.matrix("lm_head")
    return kernels.linear(quantize(matrix, quantization) if quantization else matrix)


def _checked(model: LanguageModel) -> LanguageModel:
    """The decoder has had the kernels checked for its own formats, and the head may have another."""
    dimensions = model.decoder.dimensions
    if model.head.quantized and model.head.quantized.format not in dimensions.formats:
        model.decoder.kernels.check(dimensions._replace(formats=(model.head.quantized.format,), experts=0))
    return model
