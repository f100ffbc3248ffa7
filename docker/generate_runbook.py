"""Render docs/runbook.md as the page that `serve` answers at /runbook, where the alerts link to."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

PROJECT = Path(__file__).parents[1]
PAGE = PROJECT / "validator/serve/http/runbook.html"
_HEAD = """\
<!doctype html>
<!-- Generated from docs/runbook.md by docker/generate_runbook.py. Do not edit. -->
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>triton-validator runbook</title>
<style>
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; overflow-wrap: anywhere }
:target { background: #fc04 }
pre { overflow-x: auto }
table { border-collapse: collapse }
th, td { border: 1px solid #8886; padding: .3rem .6rem; text-align: left; vertical-align: top }
</style>
"""


def _anchored(heading: re.Match[str]) -> str:
    anchor = re.sub(r"[^\w -]", "", heading[2]).lower().replace(" ", "-")
    return f'<{heading[1]} id="{anchor}">{heading[2]}<'


def page() -> str:
    html = MarkdownIt().enable("table").render((PROJECT / "docs/runbook.md").read_text())
    # The manual's other pages are not served, so a link to one names the file.
    html = re.sub(r'<a href="([\w-]+\.md)[^"]*">(.*?)</a>', r"\2 <small>(docs/\1)</small>", html, flags=re.DOTALL)
    return _HEAD + re.sub(r"<(h\d)>([^<]*)<", _anchored, html)


if __name__ == "__main__":
    PAGE.write_text(page())
