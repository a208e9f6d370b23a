"""The manual's manifests, against Kubernetes' published schemas and our own command line.

A LeaderWorkerSet's schema is in no package, so the classes here state the part of it that the example uses. The names,
types, choices and required fields are those of kubernetes-sigs/lws: api/leaderworkerset/v1 at commit 01e5c5a.
"""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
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
# The controller gives these variables to every container, init containers too, and these labels to every pod.
VARIABLES = {"LWS_GROUP_SIZE", "LWS_LEADER_ADDRESS", "LWS_WORKER_INDEX"}
NAME_LABEL = "leaderworkerset.sigs.k8s.io/name"
INDEX_LABEL = "leaderworkerset.sigs.k8s.io/worker-index"  # "0" for a leader


class Strict(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    pass


class LeaderWorkerTemplate(Strict):
    worker_template: dict[str, Any]  # a pod template
    size: Annotated[int, msgspec.Meta(ge=1)] = 1
    restart_policy: Literal["Default", "RecreateGroupOnPodRestart", "RecreateGroupAfterStart", "None"] = (
        "RecreateGroupOnPodRestart"
    )


class LeaderWorkerSetSpec(Strict):
    leader_worker_template: LeaderWorkerTemplate
    replicas: Annotated[int, msgspec.Meta(ge=0, le=1_000_000)] = 1
    startup_policy: Literal["LeaderCreated", "LeaderReady"] = "LeaderCreated"


class LeaderWorkerSet(Strict):
    api_version: Literal["leaderworkerset.x-k8s.io/v1"]
    kind: Literal["LeaderWorkerSet"]
    metadata: dict[str, Any]
    spec: LeaderWorkerSetSpec


def pod_template(template):
    return {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "node"}, "template": template}


def test_the_manifests_fit_their_schemas_and_a_misspelt_field_would_not():
    for manifest in (DEPLOYMENT, SERVICE, GROUP_SERVICE, pod_template(TEMPLATE)):
        validate(manifest, latest_version(), strict=True)
    with pytest.raises(ValidationError):
        validate(pod_template({"spec": TEMPLATE["spec"] | {"volume": []}}), latest_version(), strict=True)


def test_the_leader_worker_sets_own_fields_fit_its_schema():
    spec = msgspec.convert(GROUP, LeaderWorkerSet).spec
    assert spec.startup_policy == "LeaderCreated"  # a leader is ready only once its worker has joined
    assert spec.leader_worker_template.restart_policy == "RecreateGroupOnPodRestart"  # no node can rejoin


@pytest.mark.parametrize("change", [{"replica": 1}, {"replicas": "1"}, {"startupPolicy": "Created"}, {"size": 2}])
def test_a_misspelt_or_misplaced_field_of_the_set_would_not(change):
    with pytest.raises(msgspec.ValidationError, match=next(iter(change))):
        msgspec.convert(GROUP | {"spec": GROUP["spec"] | change}, LeaderWorkerSet)


def test_the_example_relies_only_on_what_the_controller_provides():
    name = GROUP["metadata"]["name"]
    assert set(re.findall(r"LWS_\w+", yaml.dump(TEMPLATE))) == VARIABLES
    assert GROUP_SERVICE["spec"]["selector"] == {NAME_LABEL: name, INDEX_LABEL: "0"}
    assert GROUP_SERVICE["metadata"]["name"] != name  # which the controller's headless Service takes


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
