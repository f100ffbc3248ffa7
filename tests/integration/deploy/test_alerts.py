import re
import runpy
import shutil
import sys
from urllib.parse import urldefrag

import pytest
import yaml

from tests.support.paths import PROJECT
from tests.support.tools import DOCKER, alert_rules, output_of, prometheus_program, read_yaml, run

RULES = {rule["alert"]: rule for rule in alert_rules()}


def test_prometheus_accepts_its_configuration_and_rules():
    checked = output_of(prometheus_program("promtool"), "check", "config", DOCKER / "prometheus/prometheus.yaml")
    assert f"{len(RULES)} rules found" in checked


def test_rules_pass_their_promtool_tests():
    assert "SUCCESS" in output_of(
        prometheus_program("promtool"), "test", "rules", DOCKER / "prometheus/alerts.test.yaml"
    )


def promtool_test(folder, rules, tests):
    (folder / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    (folder / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    return run(prometheus_program("promtool"), "test", "rules", folder / "tests.yaml")


@pytest.mark.parametrize(
    "names",
    [("model", "version"), *(pytest.param((name,), marks=pytest.mark.slow) for name in ("model", "version"))],
    ids="+".join,
)
def test_every_alert_says_the_same_when_the_target_has_labels_like_ours(tmp_path, names):
    """The series are renamed here as a scrape would. tests/integration/deploy/test_alert_delivery.py has a real one."""

    def scraped(series):
        for name in names:
            series = re.sub(rf"\b{name}=", f"exported_{name}=", series).replace("{", f'{{{name}="of-the-pod", ', 1)
        return series

    def expected(alert):
        labels = alert["exp_labels"]
        renamed = {f"exported_{name}": labels[name] for name in names if name in labels}
        kept = {name: "of-the-pod" for name in names if "model" not in labels}
        return {**alert, "exp_labels": labels | renamed | kept}

    # As text, or `0x120` would be a number.
    written = yaml.load((DOCKER / "prometheus/alerts.test.yaml").read_text(), yaml.BaseLoader)
    tests = [
        {
            "interval": test["interval"],
            "input_series": [{**each, "series": scraped(each["series"])} for each in test["input_series"]],
            "alert_rule_test": [
                {**case, "exp_alerts": list(map(expected, case["exp_alerts"]))} for case in test["alert_rule_test"]
            ],
        }
        for test in written["tests"]
        # Left out: the alert on `up`, and a model with no version, whose alert shows the pod's.
        if "alert_rule_test" in test and "TritonValidatorAbsent" not in str(test) and "never loaded" not in test["name"]
    ]
    checked = promtool_test(tmp_path, list(RULES.values()), tests)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_every_alert_has_a_promtool_test_in_which_it_fires():
    tests = read_yaml(DOCKER / "prometheus/alerts.test.yaml")["tests"]
    fired = {case["alertname"] for test in tests for case in test.get("alert_rule_test", []) if case["exp_alerts"]}
    assert fired == set(RULES)


def test_only_faults_that_are_not_contained_are_critical():
    critical = {name for name, rule in RULES.items() if rule["labels"]["severity"] == "critical"}
    assert critical == {"TritonValidatorBatchDivergence", "TritonValidatorWrongEngine"}


def test_every_command_quotes_the_model_name():
    quoted = r"""'{{ or $labels.model "" | reReplaceAll "'" "'\\''" }}'"""
    for rule in RULES.values():
        for key in ("command", "incident"):
            assert "$labels.model" not in rule["annotations"].get(key, "").replace(quoted, "")


def test_the_runbook_has_one_entry_for_each_alert():
    headings = re.findall(r"^## (TritonValidator\w+)$", (PROJECT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert headings == list(RULES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


def test_every_alert_links_to_its_own_section_of_the_served_runbook():
    generator = runpy.run_path(str(DOCKER / "generate_runbook.py"))
    page = generator["PAGE"].read_text()
    assert page == generator["page"](), "run `python docker/generate_runbook.py`"
    links = {name: urldefrag(rule["annotations"]["runbook_url"]) for name, rule in RULES.items()}
    assert len({link.url for link in links.values()}) == 1
    for name, link in links.items():
        assert f'<h2 id="{link.fragment}">{name}</h2>' in page
    for target in re.findall(r'href="([^"]*)"', page):
        assert f'id="{target.removeprefix("#")}"' in page


def test_one_flag_moves_every_runbook_link(tmp_path):
    copy, url = shutil.copytree(DOCKER, tmp_path / "docker"), "https://wiki.example/runbook?team=ml"
    assert run(sys.executable, copy / "generate_alerts.py", "--runbook-url", url + "#top").returncode == 2
    output_of(sys.executable, copy / "generate_alerts.py", "--runbook-url", url)
    for name in ("prometheus", "grafana/provisioning/alerting", "kubernetes/base"):
        links = re.findall(r"runbook_url: (\S+)", (copy / name / "alerts.yaml").read_text())
        assert links == [f"{url}#{alert.lower()}" for alert in RULES]


def test_generated_files_are_up_to_date():
    for path, text in runpy.run_path(str(DOCKER / "generate_alerts.py"))["generated_files"]().items():
        assert path.read_text() == text, "run `python docker/generate_alerts.py`"


@pytest.fixture(scope="module")
def grafana_rules():
    groups = read_yaml(DOCKER / "grafana/provisioning/alerting/alerts.yaml")["groups"]
    return [rule for group in groups for rule in group["rules"]]


def test_grafana_has_the_same_alerts(grafana_rules):
    as_prometheus = [
        {
            "alert": rule["title"],
            "expr": rule["data"][0]["model"]["expr"],
            "for": rule["for"],
            "labels": rule["labels"],
            "annotations": {
                key: text.replace("$values.A.Value", "$value") for key, text in rule["annotations"].items()
            },
        }
        for rule in grafana_rules
    ]
    assert as_prometheus == [{"for": "0s", **rule} for rule in RULES.values()]


def test_grafana_alerts_keep_within_what_grafana_supports(grafana_rules):
    (source,) = read_yaml(DOCKER / "grafana/provisioning/datasources/prometheus.yaml")["datasources"]
    assert len({rule["uid"] for rule in grafana_rules}) == len(grafana_rules)
    for rule in grafana_rules:
        assert re.fullmatch(r"[a-z-]{1,40}", rule["uid"])
        assert rule["data"][0]["datasourceUid"] == source["uid"]
        assert rule["noDataState"] == "OK", "a rule returns nothing while all is well"
        assert not re.search(r"\$value\b|\bquery\b", " ".join(rule["annotations"].values()))
        assert "$" not in str(rule["labels"]), "Grafana would take it for a variable"


def test_grafana_can_expand_every_template_with_no_data(grafana_rules, tmp_path):
    """Grafana uses Prometheus's template engine, with `missingkey=invalid`. That option is simulated here."""
    no_data = "{{ $labels := (args).none }}{{ $values := (args).none }}"
    annotations = {
        f"{rule['title']}_{key}": no_data + text for rule in grafana_rules for key, text in rule["annotations"].items()
    }
    rule = {"alert": "NoData", "expr": "vector(1)", "annotations": annotations}
    # Expecting no alert has promtool print the one that it got.
    test = {"interval": "1m", "alert_rule_test": [{"alertname": "NoData", "eval_time": "0m", "exp_alerts": []}]}
    finished = promtool_test(tmp_path, [rule], [test])
    printed = finished.stdout + finished.stderr
    assert all(f"{name}=" in printed for name in annotations), printed
    assert re.findall(r'(\w+)="<error expanding', printed) == []
    assert 'TritonValidatorAbsent_command="docker logs triton-validator"' in printed, "it does fire without data"
