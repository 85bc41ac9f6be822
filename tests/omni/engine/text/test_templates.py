import shutil

import pytest
import transformers

import omni
from tests.omni.engine import checkpoints

# As SmolVLM's: the prompt ends at the colon, and the model writes the space.
COLONS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
COLONS += "{% if add_generation_prompt %}assistant:{% endif %}"


def with_template(tiny, folder, template):
    (shutil.copytree(tiny, folder, dirs_exist_ok=True) / "chat_template.jinja").write_text(template)
    return checkpoints.thinker(folder)


@pytest.mark.parametrize(
    ("template", "expected"), [(COLONS, "a b"), (checkpoints.TEMPLATE, " a b")], ids=["its", "own"]
)
def test_a_replys_first_space_is_dropped_only_if_it_is_the_templates(tiny, tmp_path, template, expected):
    forced = {"forced_tokens": transformers.AutoTokenizer.from_pretrained(tiny).encode(" a b")}
    with with_template(tiny, tmp_path, template) as pipeline:
        assert pipeline.generate("Hi", max_tokens=4, sampling={"thinker": forced}).text == expected
        assert pipeline.generate("Hi", response_format={"type": "regex", "regex": " a"}).text == " a"


def test_a_truncated_template_is_named(tiny, tmp_path):
    with pytest.raises(omni.ConfigError, match=r"chat_template\.jinja is damaged"):
        with_template(tiny, tmp_path, checkpoints.TEMPLATE[:40])
