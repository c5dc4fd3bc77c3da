"""The alerts, the dashboard and the runbook, against Prometheus itself."""

import json
import re
import shutil
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request

from conftest import ROOT, chat, eventually, write_files

MONITORING = ROOT / "monitoring"
ALERTS = (MONITORING / "alerts.yml").read_text()
RAILS = "rails: {input: {flows: [regex check input]}, config: {regex_detection: {input: {words: [swordfish]}}}}"


def test_each_alert_passes_its_test_and_has_its_section_in_the_runbook():
    subprocess.run(["promtool", "test", "rules", MONITORING / "alerts.test.yml"], check=True)
    names = re.findall(r"- alert: (\w+)", ALERTS)
    assert names == re.findall(r"^## (\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert set(names) == set(re.findall(r'alertname="(\w+)"', (MONITORING / "alerts.test.yml").read_text()))


def test_prometheus_scrapes_the_server_and_every_query_finds_its_metrics(hone, serve, tiny_models, tmp_path):
    hone("index", write_files(tmp_path / "docs", {"a.txt": "Tea is free."}), "-o", tmp_path / "kb")
    guards = "--index", tmp_path / "kb", "--min-score", 0, "--rails", write_files(tmp_path / "r", {"config.yml": RAILS})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def query(expression):
        with urllib.request.urlopen(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}") as answer:
            return json.load(answer)["data"]["result"]

    def has_rates():
        try:
            return query("status:hone_client_requests:rate5m")
        except urllib.error.URLError:
            return False

    with serve(tiny_models / "smol", *guards, "--drift") as server:
        assert chat(server, "Is tea free?", max_tokens=3).status == 200
        config = shutil.copytree(MONITORING, tmp_path / "monitoring") / "prometheus.yml"
        target = server.url.removeprefix("http://")
        config.write_text(config.read_text().replace("127.0.0.1:8000", target).replace("15s", "1s"))
        command = ["prometheus", f"--config.file={config}", f"--web.listen-address={address}"]
        with subprocess.Popen([*command, f"--storage.tsdb.path={tmp_path / 'data'}"]) as prometheus:
            try:
                eventually(has_rates)
                assert [own["metric"]["status"] for own in has_rates()] == ["200"] and query('up{job="hone"} == 1')
                dashboard = (MONITORING / "dashboard.json").read_text()
                for name in set(re.findall(r"\b(?:vllm:|hone_|process_|status:)[\w:]+", dashboard + ALERTS)):
                    assert query(name), name
                for target in [own for panel in json.loads(dashboard)["panels"] for own in panel["targets"]]:
                    assert query(target["expr"].replace("$job", "hone").replace("$__rate_interval", "1m")), target
            finally:
                prometheus.kill()
