"""The split's Compose file and manifests: against their published schemas, our command line, and the router's."""

import json
import re
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml
from kubernetes_validate.utils import latest_version, validate
from vllm_router.launch_router import parse_router_args

from mlaserve.server.cli.main import parse
from mlaserve.server.cli.settings import engine_config

ROOT = Path(__file__).parents[2]
COMPOSE = yaml.safe_load((ROOT / "docs/examples/compose.yaml").read_text())
MANIFESTS = list(yaml.safe_load_all((ROOT / "docs/examples/split.yaml").read_text()))
PODS = {each["metadata"]["name"]: each["spec"]["template"] for each in MANIFESTS if each["kind"] == "Deployment"}


def assert_a_pair(prefill, decode):
    ours, theirs = prefill.kv_transfer_config, decode.kv_transfer_config
    assert ours.produces and theirs.consumes and ours.kv_connector == theirs.kv_connector
    assert prefill.is_peer(theirs.kv_ip) and decode.is_peer(ours.kv_ip)
    for name in ("model", "dtype", "kv_cache_dtype", "block_size", "num_speculative_tokens"):
        assert getattr(prefill, name) == getattr(decode, name)
    assert f"rocm) extra=[{ours.extra}]" in (ROOT / "scripts/image/install.sh").read_text().replace("'", "")


def test_the_compose_file_fits_its_schema_and_a_misspelt_field_would_not():
    schema = json.loads((files("check_jsonschema") / "builtin_schemas/vendor/compose-spec.json").read_text())
    jsonschema.validate(COMPOSE, schema)
    with pytest.raises(jsonschema.ValidationError, match="ulimit"):
        jsonschema.validate({"services": {"prefill": COMPOSE["services"]["prefill"] | {"ulimit": {}}}}, schema)


def test_the_compose_files_lines_fit_each_other():
    services = COMPOSE["services"]
    engines = [engine_config(parse(services[role]["command"])[1]) for role in ("prefill", "decode")]
    assert_a_pair(*engines)
    for role, engine in zip(("prefill", "decode"), engines, strict=True):
        assert engine.kv_transfer_config.kv_ip == services[role]["networks"]["private"]["ipv4_address"]
        assert engine.world_size == len(services[role]["environment"]["HIP_VISIBLE_DEVICES"].split(","))
        assert "ports" not in services[role]
    router = parse_router_args(services["router"]["command"][1:])
    assert (router.prefill_urls, router.decode_urls) == ([("http://prefill:8000", None)], ["http://decode:8000"])


def test_the_manifests_fit_their_schemas():
    for manifest in MANIFESTS:
        validate(manifest, latest_version(), strict=True)


def test_the_manifests_lines_fit_each_other():
    engines = []
    for index, role in enumerate(("prefill", "decode")):
        (container,) = PODS[f"r1-{role}"]["spec"]["containers"]
        line = [word.replace("$(POD_IP)", f"10.244.{index}.7") for word in container["args"]]
        engines.append(engine_config(parse(line)[1]))
        assert engines[-1].world_size == container["resources"]["limits"]["amd.com/gpu"]
        assert (engines[-1].kv_offloading_size or 0) < int(container["resources"]["requests"]["memory"][:-2])
    assert_a_pair(*engines)
    (container,) = PODS["r1-router"]["spec"]["containers"]
    router = parse_router_args(container["command"][1:])
    assert router.prefill_selector == PODS["r1-prefill"]["metadata"]["labels"]
    assert router.decode_selector == PODS["r1-decode"]["metadata"]["labels"]
    tested = re.search(r"vllm-router==([\d.]+)", (ROOT / "pyproject.toml").read_text())[1]
    assert container["image"] == COMPOSE["services"]["router"]["image"] == f"vllm/vllm-router:v{tested}"
