"""Prometheus's own checker accepts the metrics. It needs `promtool` on the PATH."""

import subprocess
import urllib.request

from harness import numbered


def test_promtool_finds_no_fault_in_the_metrics(broker, connect):
    for domain in ["priority", "fanout", "broadcast"]:
        uri = f"bmq://{domain}/q"
        connect().writer(uri).send(uri, numbered(range(3)))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = direct.open(f"http://{broker.http_address}/metrics").read()
    assert b'domain="fanout",queue="q",app="b"' in page

    checked = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True, check=False)
    assert (checked.returncode, checked.stdout, checked.stderr) == (0, b"", b"")
