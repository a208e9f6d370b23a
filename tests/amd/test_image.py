"""The image's entry point and health check, started as the Dockerfile says. `.ci/image` runs these under its torch."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from support.checkpoints import oracle_logprobs
from support.server import Server
from support.stock import stock

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
FLAGS = ["--device", "cpu", "--dtype", "float32", "--skip-tokenizer-init", "--port", "0"]
AS_PROCESS_1 = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


def instruction(name):
    words = json.loads(re.search(rf"^{name} .*?(\[.*\])$", DOCKERFILE, re.MULTILINE)[1])
    return [word.replace("/opt/mlaserve/image", str(ROOT / "scripts/image")) for word in words]


def run(*words, **options):
    return subprocess.run(list(map(str, words)), env=ENVIRONMENT, text=True, capture_output=True, **options)


def health(process):
    """None, or why the container is unhealthy."""
    result = run(*instruction("HEALTHCHECK"), process.pid)
    return result.stderr if result.returncode else None


@contextlib.contextmanager
def container(folder, *words, prefix=()):
    """The image listens on every address; these tests move that default to a loopback one."""
    line = [*prefix, *instruction("ENTRYPOINT"), *map(str, words)]
    environment = ENVIRONMENT | {"MLASERVE_HOST": "127.0.0.2"}
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(line, stdout=log, stderr=log, env=environment, cwd=folder)
    try:
        yield Server(process, folder / "log")
    finally:
        process.kill()
        process.wait()


def test_the_defaults_of_the_image():
    assert "MLASERVE_HOST=0.0.0.0" in DOCKERFILE and "EXPOSE 8000" in DOCKERFILE
    assert "serve" in run(*instruction("ENTRYPOINT"), *instruction("CMD"), check=True).stdout


def test_every_base_image_is_a_build_argument():
    before, stages = DOCKERFILE.split("\nFROM ", 1)  # only an argument declared before the first stage can name a base
    bases = re.findall(r"^FROM (\S+)", f"FROM {stages}", re.MULTILINE)
    assert sorted(bases) == sorted(f"${{{name}}}" for name in re.findall(r"^ARG (\w+)=\S", before, re.MULTILINE))


def test_a_model_and_flags_serve_transformers_logprobs_until_sigterm(tmp_path):
    folder, model = stock("deepseek_v3")
    with container(tmp_path, folder, "-tp", 2, *FLAGS) as server:
        server.url = server.wait_for_log(r"Serving .* at (http://127\.0\.0\.2:\d+)\n")[1]
        assert health(server.process) is None

        prompt = list(range(5, 150))
        reply = server.complete(prompt, max_tokens=1, echo=True, logprobs=0, temperature=0)["choices"][0]
        rows = oracle_logprobs(model, prompt)
        expected = [*rows[range(len(prompt) - 1), prompt[1:]].tolist(), rows[-1].max().item()]
        assert reply["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)

        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(60) == 0 and not any(child.is_running() for child in children)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_the_health_check_follows_a_config_file_and_tls_and_sees_a_hang(tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out certificate.pem"
    run(*make.split(), cwd=tmp_path, check=True)
    (tmp_path / "flags.yaml").write_text("host: 127.0.0.1\nssl-keyfile: key.pem\nssl-certfile: certificate.pem\n")
    with container(tmp_path, "serve", stock("deepseek_v3")[0], "--config", "flags.yaml", *FLAGS) as server:
        server.wait_for_log(r"Serving .* at https://127\.0\.0\.1:")
        assert health(server.process) is None
        server.process.send_signal(signal.SIGSTOP)
        assert "does not answer" in health(server.process)


def blocked(tmp_path):
    """A model whose config.json never arrives, so that a command stays in its start."""
    (tmp_path / "model").mkdir()
    os.mkfifo(tmp_path / "model" / "config.json")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("words", "healthy"), [(["serve"], False), (["serve", "-dp", 2, "-n", 2, "-r", 1], True), (["compile"], True)]
)
def test_only_a_node_that_serves_http_must_be_listening(words, healthy, tmp_path):
    model = blocked(tmp_path)
    extra = ["--arch", "gfx942"] if words == ["compile"] else []
    with container(tmp_path, words[0], model, *words[1:], *extra, *FLAGS) as server, (model / "config.json").open("w"):
        assert (health(server.process) is None) == healthy


def test_a_command_ends_on_sigterm_as_process_1(tmp_path):
    if not shutil.which("unshare") or run(*AS_PROCESS_1, "true").returncode:
        pytest.skip("needs the right to make a process namespace")
    model = blocked(tmp_path)
    words = "plan", model, "--gpu", "mi300x"
    with container(tmp_path, *words, prefix=AS_PROCESS_1) as command, (model / "config.json").open("w"):
        psutil.Process(command.process.pid).children()[0].terminate()
        assert command.process.wait(60) == 128 + signal.SIGTERM


def test_other_commands_and_programs(tmp_path):
    entry, folder = instruction("ENTRYPOINT"), stock("deepseek_v3")[0]
    assert "-tp 1" in run(*entry, "plan", folder, "--gpu", "mi355x", check=True).stdout
    assert run(*entry, "mlaserve", "--version", check=True).stdout.strip()
    assert run(*entry, "bash", "-c", 'echo "$0"; exit 7', "two words").returncode == 7
    (tmp_path / "test").mkdir()  # a model's folder may have a program's name
    assert "config.json" in run(*entry, "test", *FLAGS, cwd=tmp_path).stderr


def test_the_install_refuses_another_build_of_torch():
    result = run(ROOT / "scripts/image/install.sh", "cuda" if torch.version.hip else "rocm")
    assert result.returncode == 1 and "build of torch" in result.stderr
