"""The web UI as a person uses it, in Chromium."""

import base64
import os
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.app.serving import KEY, wait_for

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
PATIENCE_MS = 120_000
DROP_OR_PASTE = """([how, name, type, base64]) => {
  const data = new DataTransfer(), settings = { bubbles: true, cancelable: true };
  data.items.add(new File([Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0))], name, { type }));
  const event = how === "drop"
    ? new DragEvent(how, { ...settings, dataTransfer: data })
    : new ClipboardEvent(how, { ...settings, clipboardData: data });
  document.querySelector("#message textarea").dispatchEvent(event);
}"""
expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=QUIET + OFFLINE, chromium_sandbox=False if os.geteuid() == 0 else None
        )


class Person:
    """With a browser profile of their own. Whatever their page asks of another host is noted, and finds none."""

    def __init__(self, browser, url, opens_tab=True):
        self.url, self.foreign, self.errors = url, [], []
        self.context = browser.new_context(
            http_credentials={"username": "", "password": KEY},
            permissions=["clipboard-read", "clipboard-write"],
            reduced_motion="reduce",
            viewport={"width": 800, "height": 600},
        )
        self.context.set_default_timeout(PATIENCE_MS)
        self.context.on("request", self._note)
        if opens_tab:
            self.open_tab()

    def _note(self, request):
        if not re.sub(r"(?<=//)[^/]*@", "", request.url).removeprefix("blob:").startswith((self.url, "data:")):
            self.foreign.append(request.url)

    def open_tab(self, is_patient=True, url=None):
        """A patient person waits for the tabs, and does not begin on the first screen."""
        self.page = page = self.context.new_page()
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: "Content Security Policy" in line.text and self.errors.append(line.text))
        page.goto(url or self.url)
        self.messages, self.answers = page.locator(".ny-typed"), page.locator("#history .bot-row")
        self.footers, self.status = page.locator(".ny-footer"), page.locator(".ny-status")
        self.box, self.chats = page.get_by_label("Message", exact=True), page.locator("#chats li")
        if is_patient:
            self.wait_for_tabs()

    def wait_for_tabs(self):
        expect(self.page.locator("#chat #composer")).to_be_attached()

    def reload(self):
        self.page.reload()
        self.wait_for_tabs()

    def reopen(self):
        self.page.close()
        self.open_tab()

    def leave(self):
        self.context.close()
        assert not self.foreign and not self.errors

    def go_to(self, tab):
        self.page.get_by_role("tab", name=tab).click()

    def press(self, label):
        self.page.get_by_role("button", name=label, exact=True).click()

    def choose(self, label, option):
        self.page.get_by_label(label, exact=True).click()
        self.page.get_by_role("option", name=option, exact=True).click()

    def set(self, label, value):
        if not (field := self.page.get_by_label(label, exact=True)).is_visible():
            self.page.get_by_role("button", name="Settings").click()
        field.fill(str(value))

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def stop(self):
        self.press("Stop")

    def wait_for_answer(self, number):
        """Until the chat has this many, and the last has ended."""
        expect(self.footers).to_have_count(number)
        expect(self.footers.last).to_contain_text("first token")
        expect(self.page.get_by_label("Send", exact=True)).to_be_visible()

    def copied(self, index):
        self.page.evaluate("navigator.clipboard.writeText('')")
        self.page.get_by_label(re.compile("^Cop(y|ied) message")).nth(index).click()
        return wait_for(lambda: self.page.evaluate("navigator.clipboard.readText()"))

    def exported(self, label="Export"):
        with self.page.expect_download() as download:
            self.press(label)
        return download.value.path().read_text()

    def give(self, how, name, kind, data):
        """A file, by a "drop" or a "paste"."""
        self.page.evaluate(DROP_OR_PASTE, [how, name, kind, base64.b64encode(data).decode()])

    def close_warning(self, words):
        """Left alone, it would fade within a later test."""
        expect(warning := self.page.locator(".toast-body")).to_contain_text(words)
        warning.get_by_label("Close").click()
        expect(warning).to_have_count(0)

    def look_at(self, size, scheme):
        self.page.set_viewport_size(size)
        self.page.emulate_media(color_scheme=scheme)
        expect(self.page.locator("body.dark")).to_have_count(int(scheme == "dark"))

    def accessibility_faults(self):
        """Those that axe-core calls serious or critical, in what shows now."""
        from axe_playwright_python.sync_playwright import Axe  # it reads half a megabyte of script

        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(Axe().axe_script)
        violations = self.page.evaluate("axe.run({resultTypes: ['violations']}).then(found => found.violations)")
        grave = [violation for violation in violations if violation["impact"] in ("serious", "critical")]
        return [(rule["id"], node["html"][:200], node["failureSummary"]) for rule in grave for node in rule["nodes"]]

    def row(self, name):
        return self.page.locator(f".ny-row[data-row='{name}']:visible")

    def tile(self, label):
        return self.page.locator(".ny-tile:visible", has_text=label).locator(".ny-figure")
