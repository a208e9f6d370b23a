"""The manual's manifests, against Kubernetes' published schemas and our own command line.

A LeaderWorkerSet's schema is in no package, so only its pod template is checked here.
"""

import re
from pathlib import Path

import pytest
import yaml
from kubernetes_validate.utils import ValidationError, latest_version, validate

from mlaserve.server.cli.main import parse
from mlaserve.server.cli.serve import http_config
from mlaserve.server.cli.settings import engine_config

DOCS = Path(__file__).parents[2] / "docs"
GROUP, GROUP_SERVICE = yaml.safe_load_all((DOCS / "examples/two-nodes.yaml").read_text())
DEPLOYMENT, SERVICE = yaml.safe_load_all(re.search(r"```yaml\n(.*?)```", (DOCS / "deployment.md").read_text(), re.S)[1])
TEMPLATE = GROUP["spec"]["leaderWorkerTemplate"]["workerTemplate"]


def pod_template(template):
    return {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "node"}, "template": template}


def test_the_manifests_fit_their_schemas_and_a_misspelt_field_would_not():
    for manifest in (DEPLOYMENT, SERVICE, GROUP_SERVICE, pod_template(TEMPLATE)):
        validate(manifest, latest_version(), strict=True)
    with pytest.raises(ValidationError):
        validate(pod_template({"spec": TEMPLATE["spec"] | {"volume": []}}), latest_version(), strict=True)


@pytest.mark.parametrize(("template", "node"), [(DEPLOYMENT["spec"]["template"], 0), (TEMPLATE, 0), (TEMPLATE, 1)])
def test_each_pods_line_uses_its_gpus_and_its_port_and_may_finish_its_drain(template, node):
    (container,) = template["spec"]["containers"]
    size = GROUP["spec"]["leaderWorkerTemplate"]["size"]
    injected = {"LWS_GROUP_SIZE": size, "LWS_WORKER_INDEX": node, "LWS_LEADER_ADDRESS": "hy3-0.hy3.default"}
    args = parse([re.sub(r"\$\((\w+)\)", lambda name: str(injected[name[1]]), word) for word in container["args"]])[1]
    engine = engine_config(args)
    http = http_config(args, engine.model)
    gpus = container["resources"]["limits"]["amd.com/gpu"]
    assert engine.ranks == range(node * gpus, (node + 1) * gpus)
    assert container["ports"] == [{"name": "http", "containerPort": http.port}]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert template["spec"]["terminationGracePeriodSeconds"] > pause + http.shutdown_timeout
