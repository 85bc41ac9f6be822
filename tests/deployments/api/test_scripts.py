"""A script with no voice, where the whole text is known beforehand."""

import httpx
import pytest

import omni
from deployments.cli.speak import speak_to_file


def test_the_speech_route_refuses_a_script_with_no_voice_before_any_sound(lite_url):
    def post(text):
        return httpx.post(f"{lite_url}/v1/audio/speech", json={"input": text}, trust_env=False, timeout=60)

    refused = post("Yes. " * 50 + "Це їжа.")
    assert refused.status_code == 400
    assert "Cyrillic script of 'Це їжа.'; set voices.uk " in refused.json()["error"]["message"]
    assert post("π. <!-- 你好 -->").status_code == 200


def test_omni_speak_refuses_a_script_in_a_later_part_before_any_sound(lite, tmp_path):
    with pytest.raises(omni.InvalidRequest, match=r"Han script .* set voices\.zh "):
        speak_to_file(lite, "Yes. " * 900 + "你好。", tmp_path / "a.wav", {})
    assert not list(tmp_path.iterdir())
