import html
import json
import os
import re
import shutil
import subprocess

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
WIDTHS = (360, 720, 1280)
FIGURE_TEXT = 10 * 96 / 72  # pixels, in a figure at its natural size
# The pages allow no script of their own, so this one measures them from outside, each in a frame.
MEASURE = """<pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(frame => {
    const page = frame.contentDocument;
    page.querySelectorAll("details").forEach(details => details.open = true);
    return {
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      scales: [...page.images].map(image => image.naturalWidth && image.width / image.naturalWidth),
      requests: frame.contentWindow.performance.getEntriesByType("resource").length,
      scripts: page.scripts.length,
      text: page.body.innerText,
    };
  }));
</script>"""


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
def test_the_pages_fit_and_can_be_read_from_phone_to_desktop(report_page, comparison_page, tmp_path):
    frames = [
        f'<iframe width="{width}" srcdoc="{html.escape(page.read_text("utf-8"))}"></iframe>'
        for page in (report_page, comparison_page)
        for width in WIDTHS
    ]
    (tmp_path / "frames.html").write_text('<meta charset="utf-8">' + "".join(frames) + MEASURE, "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update hide-scrollbars dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run(
        [*command, (tmp_path / "frames.html").as_uri()], capture_output=True, check=True, timeout=300
    )
    measured = json.loads(html.unescape(re.search("<pre>(.*)</pre>", shown.stdout.decode(), re.DOTALL)[1]))

    assert [len(page["scales"]) for page in measured] == [7, 7, 7, 2, 2, 2]
    for page in measured:
        assert (page["overflow"], page["requests"], page["scripts"]) == (0, 0, 0)
        assert min(page["scales"]) * FIGURE_TEXT >= 10.5  # a figure that fails to load has scale 0
        assert "cost $_$ <b>" in page["text"]
    assert "The promise holds" in measured[0]["text"]
    assert "<script>alert(1)</script>" in measured[0]["text"]
