"""The admin in headless Chromium. SCREENSHOTS names a directory for a picture of each page."""

import os
from pathlib import Path

import pytest
from django.contrib.auth import get_user_model
from playwright.sync_api import expect, sync_playwright

from celery_safeguards import now, revoke
from tests.integration.operations import tasks
from tests.support.deployment import MANAGE
from tests.support.operations import HOSTILE, beat, safeguards, store
from tests.support.ports import HOST, Port, is_listening
from tests.support.servers.programs import find_program
from tests.support.waiting import wait_until

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
STANDS_OUT = """sign => {
    const brightness = color => color.match(/\\d+/g).slice(0, 3).reduce((a, b) => +a + +b) / 3;
    const behind = node => {
        const color = getComputedStyle(node).backgroundColor;
        return color.startsWith("rgba") ? behind(node.parentElement) : color;
    };
    return [...document.querySelectorAll(".card strong, .problems li, .state, .lead")]
        .map(node => [getComputedStyle(node).color, behind(node)].map(brightness))
        .every(([text, background]) => sign * (text - background) > 100);
}"""
pytestmark = pytest.mark.deployment(
    admin=True, tasks=[tasks], database_settings={"ATOMIC_REQUESTS": True}
)


@pytest.fixture
def page(site):
    if not (chromium := find_program("chromium")):
        pytest.skip("Chromium is not installed: run `make servers`")
    port = Port()
    site.start_process(*MANAGE, "runserver", f"{HOST}:{port.number}", "--noreload", "--insecure")
    site.run(lambda: get_user_model().objects.create_superuser("ada", password="ada").pk)
    wait_until(lambda: is_listening(port.number))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport={"width": 1280, "height": 860})
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.dismiss() or dialog.message))
        page.on(
            "response", lambda r: r.status >= 400 and "favicon" not in r.url and faults.append(r)
        )
        page.goto(f"http://{HOST}:{port.number}/admin/")
        page.get_by_label("Username").fill("ada")
        page.locator("#id_password").fill("ada")
        page.get_by_role("button", name="Log in").click()
        yield page
        browser.close()
    port.release()
    assert faults == []


def look(page, name):
    """Our text must stand out from its background in both themes, and fit the window."""
    page.wait_for_selector("#content.safeguards")
    page.wait_for_load_state()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        # Links fade from one theme to the other.
        page.wait_for_function(STANDS_OUT, arg=1 if scheme == "dark" else -1)
        if directory := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(directory, f"{name}-{scheme}.png"), animations="disabled")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.corner
def test_someone_on_call_finds_replays_discards_and_revokes(site, page):
    @site.run
    def replayed():
        for number in range(24):
            store("parked", "campaigns.render_preview", age=250 - number, due_in=900)
        for _ in range(7):
            store("held", "campaigns.send_reminder", queue="mail", age=100_000, due_in=200_000)
        store("failed", "billing.export_ledger", queue="reports", age=11_500)
        beat("celery@worker-1", queues=["celery", "mail"])
        beat("celery@worker-2", queues=["reports"])
        revoke("campaign:7", created_before=now().timestamp() - 420)
        return store("failed", "billing.send_invoice", age=4000, args=[7, "ada@example.com"])

    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".card.parked")).to_contain_text("24")
    expect(page.get_by_role("alert")).to_contain_text("2 messages failed")
    look(page, "overview")
    page.locator(".card.failed").click()
    expect(page.locator("#messages tbody tr")).to_have_count(2)
    look(page, "messages")
    page.get_by_role("link", name="billing.send_invoice").click()
    expect(page.locator("code")).to_contain_text("ada@example.com")
    look(page, "task")
    page.get_by_role("button", name="Replay").click()
    page.get_by_role("button", name="Yes, replay").click()
    expect(page.locator(".messagelist")).to_contain_text("Replayed 1 message")
    assert site.run(lambda: safeguards("show", replayed, "--json").json[0]["state"]) == "waiting"

    hostile = site.run(lambda: store(task=HOSTILE * 6, args=[HOSTILE]))
    page.get_by_label("Search", exact=True).fill("script")
    page.keyboard.press("Enter")
    page.get_by_label(f"Select {hostile}").check()
    expect(page.get_by_label("Namespace")).to_have_count(0)
    page.set_viewport_size({"width": 420, "height": 800})
    look(page, "narrow")
    page.set_viewport_size({"width": 1280, "height": 860})
    page.get_by_role("button", name="Discard selected").click()
    look(page, "confirm")
    page.get_by_role("button", name="Yes, discard").click()
    site.client.wait_for_state(hostile, "REVOKED")

    page.get_by_role("link", name="Revocations").click()
    page.get_by_role("link", name="Revoke a scope").click()
    page.get_by_label("Scope").fill("campaign:8")
    look(page, "revoke")
    page.get_by_role("button", name="Continue").click()
    page.get_by_role("button", name="Yes, revoke").click()
    expect(page.locator("#result_list")).to_contain_text("campaign:8")
    page.get_by_role("link", name="Home").click()
    expect(page.locator("#recent-actions-module li")).to_have_count(3)
