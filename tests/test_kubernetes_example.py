"""The example keeps its batches when a pod goes, and its clients can find them again."""

import re
from pathlib import Path

import yaml

from paceline.machine import data_dir

ROOT = Path(__file__).parents[1]
SPECS = {
    (document["kind"], document["metadata"]["name"]): document["spec"]
    for document in yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
}


def test_the_data_folder_of_the_image_is_on_a_volume_that_outlives_the_pod(monkeypatch):
    monkeypatch.delenv("XDG_DATA_HOME")
    monkeypatch.setenv("HOME", re.search(r"ENV HOME=(\S+)", (ROOT / "Dockerfile").read_text())[1])
    pods = SPECS["StatefulSet", "paceline"]
    claims = {claim["metadata"]["name"] for claim in pods["volumeClaimTemplates"]}
    (container,) = pods["template"]["spec"]["containers"]
    kept = [mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] in claims]
    assert any(map(data_dir().is_relative_to, kept))


def test_batches_go_to_one_pod_which_is_never_scaled_away():
    (pod,) = SPECS["Service", "paceline-batches"]["selector"].values()
    scaling = SPECS["HorizontalPodAutoscaler", "paceline"]
    target = scaling["scaleTargetRef"]
    assert (target["kind"], target["name"]) in SPECS
    assert pod in [f"{target['name']}-{number}" for number in range(scaling["minReplicas"])]
