"""The admin in headless Chromium. SCREENSHOTS names a directory for a picture of each page."""

import os
from pathlib import Path

import pytest
from django.contrib.auth import get_user_model
from playwright.sync_api import expect, sync_playwright

from celery_safeguards import now, pause, revoke
from tests.integration.operations import browser_tasks as tasks
from tests.support.deployment import MANAGE
from tests.support.operations import HOSTILE, beat, column, safeguards, store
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
NOTHING_IS_CUT_OFF = """() => document.documentElement.scrollWidth <= innerWidth
    && [...document.querySelectorAll("#content td")]
        .every(cell => cell.getBoundingClientRect().right <= innerWidth)"""
DESK, PHONE = {"width": 1280, "height": 860}, {"width": 390, "height": 844}
CUSTOMER = "\u0645\u06cc\u200c\u0631\u0648\u0645\U0001f469\u200d\U0001f4bb"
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
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(viewport=DESK)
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
    assert page.evaluate(NOTHING_IS_CUT_OFF)


def look_on_a_phone(page, name):
    page.wait_for_load_state()
    for size, suffix in ((PHONE, "phone"), (DESK, "desk")):
        page.set_viewport_size(size)
        if directory := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(directory, f"{name}-{suffix}.png"), full_page=True)
        assert page.evaluate(NOTHING_IS_CUT_OFF), (name, suffix)


def click(page, *names):
    """Links or buttons, one page after another."""
    for name in names:
        named = {"name": name, "exact": True}
        with page.expect_navigation():
            page.get_by_role("link", **named).or_(page.get_by_role("button", **named)).first.click()


@pytest.mark.corner
def test_someone_on_call_finds_replays_discards_and_revokes(site, page):
    @site.run
    def replayed():
        for number in range(24):
            store("parked", "campaigns.render_preview", age=250 - number, due_in=900)
        for _ in range(7):
            store("held", "campaigns.send_reminder", queue="mail", age=100_000, due_in=200_000)
        store("failed", "billing.export_ledger", queue="reports", age=11_500)
        beat("celery@worker-1", ["campaigns.send_reminder"], queues=["celery", "mail"])
        beat("celery@worker-2", queues=["reports"])
        revoke("campaign:7", created_before=now().timestamp() - 420)
        pause("customer:42")
        for _ in range(3):
            store(
                "paused", "shop.ship_order", age=900, marks={"scopes": ["customer:42"]}, due_at=None
            )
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
    click(page, "Messages")
    page.get_by_label("Search", exact=True).fill("script")
    page.keyboard.press("Enter")
    page.get_by_label(f"Select {hostile}").check()
    expect(page.get_by_label("Namespace")).to_have_count(0)
    page.set_viewport_size(PHONE)
    look(page, "narrow")
    page.set_viewport_size(DESK)
    page.get_by_role("button", name="Discard selected").click()
    look(page, "confirm")
    page.get_by_role("button", name="Yes, discard").click()
    site.client.wait_for_state(hostile, "REVOKED")

    page.get_by_role("link", name="Revocations").first.click()
    page.get_by_role("link", name="Revoke a scope").click()
    page.get_by_label("Scope").fill("campaign:8")
    look(page, "revoke")
    page.get_by_role("button", name="Continue").click()
    page.get_by_role("button", name="Yes, revoke").click()
    expect(page.locator(".messagelist")).to_contain_text("Revoked scope 'campaign:8'")
    page.get_by_role("link", name="Home").click()
    expect(page.locator("#recent-actions-module li")).to_have_count(3)


def test_someone_on_call_mends_one_customers_tasks_beside_a_worker(site, page):
    def wait_for(task_id, state):
        wait_until(lambda: site.run(lambda: column("state").get(task_id)) == state)

    site.start_worker(concurrency=1)
    said, scope = page.locator(".messagelist"), f"customer:{CUSTOMER}"
    parent = site.run(lambda: tasks.order.delay(CUSTOMER, ["4111", "4222", "4333"]))
    first, second, third = site.client.app.AsyncResult(parent).get(timeout=30)
    for task_id in (first, second, third):
        wait_for(task_id, "errored")

    click(page, "Messages")
    page.get_by_label("State").select_option("parked")
    page.get_by_label("Search", exact=True).fill(first[:8].upper())
    click(page, "Filter")
    page.get_by_role("link", name=first).click()
    expect(page.locator(".facts")).to_contain_text("card 4111 was refused")
    look_on_a_phone(page, "story")
    story = page.url
    click(page, "Replay", "No, take me back")
    assert page.url == story
    click(page, "Replay")
    # The first click's request is held back, so that the second comes before any answer.
    posts = []
    page.route("**/act/", lambda route: posts.append(route))
    button = page.get_by_role("button", name="Yes, replay").bounding_box()
    page.mouse.dblclick(button["x"] + 5, button["y"] + 5, delay=50)
    wait_until(lambda: page.wait_for_timeout(10) or posts)
    [post] = posts
    post.continue_()
    expect(said).to_contain_text("Replayed 1 message.")
    page.unroute("**/act/")
    expect(page.locator("#history")).to_contain_text("Replayed by ada")
    wait_for(first, "succeeded")

    click(page, parent, scope)
    copied = page.locator(".scope-name").inner_text()
    click(page, "2 errored", "Replay all that match")
    site.run(lambda: safeguards("discard", second, "--no-input"))
    click(page, "Yes, replay")
    expect(said).to_contain_text("Replayed 1 message.")
    expect(said).to_contain_text("Left 1 message alone: changed meanwhile, and now revoked.")
    wait_for(third, "succeeded")
    assert site.ledger.values("charged") == ["4111", "4333"]

    click(page, "Pauses", "Pause a scope")
    page.get_by_label("Scope").fill(copied)
    click(page, "Continue", "Yes, pause")
    waiting = site.run(lambda: tasks.greet.delay(CUSTOMER, "after the pause"))
    wait_for(waiting, "paused")
    click(page, "Pauses")
    look_on_a_phone(page, "pauses")
    click(page, "Resume")
    expect(page.locator(".lead")).to_contain_text("1 paused task")
    click(page, "Yes, resume")
    wait_for(waiting, "succeeded")

    click(page, "Revoke")
    page.get_by_label("Forever").check()
    look_on_a_phone(page, "revoke-form")
    click(page, "Continue", "Yes, revoke")
    skipped = site.run(lambda: tasks.greet.delay(CUSTOMER, "after the mistake"))
    wait_for(skipped, "revoked")
    click(page, "Revocations")
    look_on_a_phone(page, "revocations")
    click(page, scope)
    look_on_a_phone(page, "scope")
    click(page, "See the 1 skipped by its revocation")
    expect(page.locator("#messages")).to_contain_text(f"scope '{scope}' was revoked forever")
    look_on_a_phone(page, "skipped")
    page.get_by_label(f"Select {skipped}").check()
    click(page, "Replay selected")
    expect(page.locator("#content")).to_contain_text("1 message will be skipped")
    look_on_a_phone(page, "warning")
    click(page, "No, take me back", scope, "Unrevoke", "Yes, unrevoke")
    click(page, "See the 1 skipped by its revocation", "Replay all that match", "Yes, replay")
    wait_for(skipped, "succeeded")
    assert site.ledger.values("greeted") == ["after the pause", "after the mistake"]

    click(page, "History")
    expect(page.locator("#history tbody tr")).to_have_count(8)
    look_on_a_phone(page, "history")
    click(page, "Overview")
    look_on_a_phone(page, "busy-overview")
