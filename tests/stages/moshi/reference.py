"""Random checkpoints in Kyutai's layout, and the `moshi` package's replies on them. `make test` fetches it."""

import copy
import io
import json
import os
import re
import sys
import tarfile
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from safetensors.torch import save_file

os.environ["NO_TORCH_COMPILE"] = "1"
sys.path.append(str(Path(sys.prefix, "moshi")))

from moshi.models import LMGen, LMModel, loaders

TINY = {"dim": 32, "num_heads": 2, "num_layers": 2, "context": 40, "text_card": 300}
TINY |= {"depformer_dim": 16, "depformer_dim_feedforward": 66, "depformer_num_heads": 2, "depformer_num_layers": 2}
MIMI = copy.deepcopy(loaders._mimi_config)
MIMI["seanet"] |= {"dimension": 32, "n_filters": 2}
MIMI["quantizer"] |= {"dimension": 8, "n_q": 8, "input_dimension": 32, "output_dimension": 32}
MIMI["transformer"] |= {"d_model": 32, "num_layers": 1, "dim_feedforward": 32}
MIMI["transformer"] |= {"input_dimension": 32, "output_dimensions": [32]}
# PersonaPlex's, for Mimi's silence and for a sine.
SILENCE = [948, 243, 1178, 546, 1736, 1030, 1978, 2008]
SINE = [430, 1268, 381, 1611, 1095, 1495, 56, 472]
VOICE = np.random.default_rng(1).integers(2048, size=(9, 8))


def build(folder, sizes=TINY, persona=False, stacked=True):
    """With `stacked`, attention's weights are as in the released files, and not as the package saves them today."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    stated = loaders._lm_kwargs | sizes | ({"dep_q": 16} if persona else {})
    weights = {name: _random(name, weight).bfloat16() for name, weight in LMModel(**stated).state_dict().items()}
    for first in [name for name in weights if stacked and re.search(r"_projs\.0\.weight", name)]:
        steps = [name for step in range(16) if (name := first.replace("projs.0", f"projs.{step}")) in weights]
        name = first.replace("in_projs.0.weight", "in_proj_weight").replace("out_projs.0", "out_proj")
        weights[name] = torch.cat([weights.pop(step) for step in steps])
    save_file(weights, folder / loaders.MOSHI_NAME)
    (folder / "config.json").write_text(json.dumps(stated | ({"model_type": "personaplex"} if persona else {})))

    mimi = loaders.get_mimi(None, MIMI).state_dict()
    for name, weight in mimi.items():
        if name.endswith(("embedding_sum", "scale")):
            weight.normal_(0, 0.1)
    save_file(mimi, folder / loaders.MIMI_NAME)
    with (folder / loaders.TEXT_TOKENIZER_NAME).open("wb") as file:
        lines = iter(Path(__file__).read_text().splitlines())
        options = {"vocab_size": 360, "byte_fallback": True, "pad_id": 3, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **options)
    if persona:
        _save_voice(folder)
    return folder


def _random(name, weight):
    noise = torch.randn(weight.shape)
    return 1 + 0.3 * noise if "alpha" in name else noise * (0.25 if "emb" in name else 1.5 * weight.shape[-1] ** -0.5)


def language_model(folder, dtype=torch.float32):
    stated = json.loads((folder / "config.json").read_text())
    stated.pop("model_type", None)
    return loaders.get_moshi_lm(folder / loaders.MOSHI_NAME, stated, dtype=dtype)


def mimi(folder):
    return loaders.get_mimi(folder / loaders.MIMI_NAME, MIMI)


def reply(folder, codes):
    """[frames - 1, 9]: the text token and the codes, greedy, one row at a time."""
    generator = LMGen(language_model(folder), use_sampling=False)
    with generator.streaming(1):
        frames = [generator.step(torch.tensor(frame)[None, :, None]) for frame in codes]
    return torch.cat(frames[1:])[..., 0].numpy()


def _delayed(model, frames):
    """Frames [count, 17] as the rows that the model reads, and the one after them, of which a part is not known."""
    initial = model._get_initial_token().flatten().tolist()
    padded = [*frames, [-2] * 17]
    return [
        [initial[k] if row <= delay else padded[row - delay][k] for k, delay in enumerate(model.delays)]
        for row in range(len(padded))
    ]


def _save_voice(folder):
    """As PersonaPlex saves one: the embeddings of all rows but the last frame's, and its ring of four rows."""
    model = language_model(folder)
    rows = torch.tensor(_delayed(model, [[3, *codes, *SINE] for codes in VOICE.tolist()]))
    with torch.no_grad():
        embeddings = sum(table(rows[:-2, k]) for k, table in enumerate([model.text_emb, *model.emb]))
    ring = torch.zeros(1, 17, 4, dtype=torch.long)
    for number, row in enumerate(rows):
        ring[0, :, number % 4] = row
    torch.save({"embeddings": embeddings[:, None, None], "cache": ring}, file := io.BytesIO())
    with tarfile.open(folder / "voices.tgz", "w:gz") as archive:
        member = tarfile.TarInfo("voices/NATM1.pt")
        member.size = len(file.getvalue())
        archive.addfile(member, io.BytesIO(file.getvalue()))


@torch.no_grad()
def persona_reply(folder, codes, role):
    """[frames, 9], by the package's two transformers, with the voice read from its codes and not from its file."""
    model = language_model(folder)
    for layer in model.transformer.layers:
        layer.self_attn.context -= 1
    text = sentencepiece.SentencePieceProcessor(str(folder / loaders.TEXT_TOKENIZER_NAME)).encode(role)
    frames = [[3, *own, *SINE] for own in VOICE.tolist()]
    frames += [[token, *SILENCE, *SINE] for token in [*[3] * 6, *text, *[3] * 6]]
    prompt = len(frames)
    frames += [[None] * 9 + heard for heard in codes.tolist()] + [[None] * 17]
    generator = LMGen(model, use_sampling=False)
    with generator.streaming(1):
        for position in range(len(frames) - 1):
            hidden, logits = model.forward_text(torch.tensor(_delayed(model, frames)[position])[None, :, None])
            token = logits.flatten().argmax()[None]
            for k, chosen in enumerate([token.item(), *generator.depformer_step(token, hidden)[0, :8].tolist()]):
                if (frame := position + 1 - model.delays[k]) >= prompt:
                    frames[frame][k] = chosen
    return np.array([frame[:9] for frame in frames[prompt:-1]])
