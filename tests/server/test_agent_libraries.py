"""Opt-in: AGENT_LIBRARIES names a folder with these libraries. See docs/server.md."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = os.environ.get("AGENT_LIBRARIES")


@pytest.mark.skipif(not FOLDER, reason="AGENT_LIBRARIES is not set")
@pytest.mark.parametrize(
    "library",
    ["langchain", "langchain_responses", "instructor", "pydantic_ai", "pydantic_ai_responses"],
)
def test_a_tool_round_trip(chat_client, library):
    script = Path(__file__).with_name("agent_libraries.py")
    command = [sys.executable, "-P", script, library, f"{chat_client.url}/v1"]
    environment = os.environ | {"PYTHONPATH": FOLDER, "LANGSMITH_TRACING": "false"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "snow" in result.stdout
