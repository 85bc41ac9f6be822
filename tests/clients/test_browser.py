import json
import os
import subprocess
import sys

import pytest

from tests.clients.browser_call import BUNDLE
from tests.support import program


@pytest.mark.slow
def test_the_js_agents_sdk_holds_a_call_over_webrtc_and_interrupts_it(lite):
    """`lite` has fetched the models, which the namespace cannot."""
    if not BUNDLE.exists() and os.environ.get("CI") != "true":
        pytest.skip("install npm, for `make test-slow` to fetch the SDK with")
    chromium = os.environ.get("CHROMIUM") or program("chromium")
    command = [program("unshare"), "--net", "--map-root-user", sys.executable, "-m", "tests.clients.browser_call"]
    output = subprocess.check_output([*command, chromium], env=os.environ | {"HF_HUB_OFFLINE": "1"}, timeout=240)
    seen = json.loads(output.splitlines()[-1])
    assert seen["errors"] == []
    assert seen["callId"].startswith("rtc_")
    question, answer, _, story = seen["texts"]
    assert question == ["user", "What is the capital of France?"]
    assert "Paris" in answer[1]
    assert 1 <= len(story[1].split()) <= 12
    after_answer, after_interruption, later = seen["energy"]
    assert 0 < after_answer < after_interruption
    assert later == pytest.approx(after_interruption, rel=1e-3)
