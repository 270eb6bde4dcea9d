"""The alert rules, checked by Prometheus's own tool and against the metrics that the endpoint really has."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from helpers.serving import tile_model
from helpers.traffic import batch, shape
from kernelrank.serving.metrics import Metrics
from kernelrank.serving.registry import Registry
from kernelrank.serving.traffic.journal import Journal

RULES = Path(__file__).parents[2] / "deploy" / "alerts.yml"


@pytest.fixture
def exposed(tmp_path):
    tile_model().save(tmp_path / "m.krm")
    Journal(tmp_path).append(batch(shape(128, 1, {'t"1\n6': 2.0, "t32": 1.0})))
    metrics = Metrics(Registry([tmp_path / "m.krm"]), Journal(tmp_path))
    metrics.request("/v1/sort", 200, 0.001)
    return metrics.render().decode()


def test_the_rules_read_only_metrics_that_exist(exposed):
    assert set(re.findall(r"kernelrank_\w+", RULES.read_text())) <= set(
        re.findall(r"kernelrank_\w+", exposed)
    )


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from the prometheus package")
def test_promtool_accepts_the_rules_their_tests_and_the_metrics(exposed):
    cases = Path(__file__).with_name("alerts_test.yml")
    for command in (["check", "rules", RULES], ["test", "rules", cases], ["check", "metrics"]):
        done = subprocess.run(["promtool", *command], input=exposed, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
