"""Real coding agents, set up as docs/agents.md says, edit a file through a server whose model is scripted."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from frontend import scripted
from frontend.agent_server import agent_server, markup, model
from frontend.offline import UNSHARE, offline

GUIDE = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
PROGRAMS = Path(sys.prefix) / "agents" / "node_modules" / ".bin"
PORT = 8000  # the guide's, which is free in a new namespace
TASK = "Fix the typo in greeting.txt"
CODEX_OFFLINE = ["check_for_update_on_startup=false", "analytics.enabled=false", 'otel.metrics_exporter="none"']
OPENCODE_OFFLINE = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]


def from_guide(heading):
    """The first block of code under it."""
    return re.search(rf"^## {heading}$.*?```\w+\n(.*?)```", GUIDE, re.MULTILINE | re.DOTALL)[1]


def find(program, needed_in_ci=False):
    if not (PROGRAMS / program).exists():
        problem = f"{program} is not in {PROGRAMS}: docs/agents.md says how to install it"
    elif not shutil.which(UNSHARE[0]) or subprocess.run([*UNSHARE, "true"]).returncode:
        problem = "unshare cannot make a network namespace here"
    else:
        return PROGRAMS / program
    assert not (needed_in_ci and os.environ.get("CI")), problem
    pytest.skip(problem)


@pytest.fixture
def greeting(tmp_path):
    path = tmp_path / "project" / "greeting.txt"
    path.parent.mkdir()
    path.write_text("Helo, wörld\n")
    return path


@pytest.fixture
def edit(tmp_path, greeting, monkeypatch):
    """Runs an agent whose model makes the given calls, one a turn, and checks the outcome."""

    def run(command, calls, variables, files):
        home = tmp_path / "home"
        home.mkdir()
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True)
            (home / name).write_text(text)
        prompts = []

        def reply_to(prompt):
            if f'"{calls[0][0]}"' not in prompt:  # a request on the side, such as for a title
                return "Typo"
            prompts.append(prompt)
            turn = prompt.count("<|tool|>")
            return f"<think>Step {turn}.</think>{markup(calls[turn])}" if turn < len(calls) else "It is fixed."

        environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)} | variables
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with offline([*command, TASK], PORT, cwd=greeting.parent, env=environment, **streams) as (process, listener):
            monkeypatch.setattr(scripted, "claim_port", lambda config: [listener])
            with agent_server(tmp_path / "model", name="coder") as server, model(server, reply_to):
                output, _ = process.communicate(timeout=300)
        assert process.returncode == 0 and "It is fixed." in output, output
        assert greeting.read_text() == "Hello, wörld\n", output
        assert len(prompts) == len(calls) + 1
        assert "<think>Step 0.</think>" in prompts[-1]
        assert "Helo, wörld" in prompts[1].partition("<|tool|>")[2]
        assert prompts[1].startswith(prompts[0])  # or the prefix cache would be of no use

    return run


def test_codex(edit):
    options = [f"--config={setting}" for setting in CODEX_OFFLINE]
    command = [find("codex", needed_in_ci=True), "exec", *options, "--skip-git-repo-check", "-s", "workspace-write"]
    patch = "*** Begin Patch\n*** Update File: greeting.txt\n@@\n-Helo, wörld\n+Hello, wörld\n*** End Patch"
    calls = [
        ("exec_command", {"cmd": "cat greeting.txt", "login": False}),
        ("exec_command", {"cmd": f"apply_patch <<'END'\n{patch}\nEND", "login": False}),
    ]
    edit(command, calls, {"MLASERVE_API_KEY": "none"}, {".codex/config.toml": from_guide("Codex CLI")})


def test_claude_code(edit, greeting):
    variables = dict(re.findall(r"export (\w+)=(.*)", from_guide("Claude Code")))
    file = {"file_path": str(greeting)}
    calls = [("Read", file), ("Edit", file | {"old_string": "Helo", "new_string": "Hello"})]
    edit([find("claude"), "--permission-mode", "acceptEdits", "--print"], calls, variables, {})


def test_opencode(edit, greeting):
    config = json.loads(from_guide("opencode")) | {"share": "disabled"}
    variables = {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFFLINE}
    file = {"filePath": str(greeting)}
    calls = [("read", file), ("edit", file | {"oldString": "Helo", "newString": "Hello"})]
    edit([find("opencode"), "run"], calls, variables, {".config/opencode/opencode.json": json.dumps(config)})
