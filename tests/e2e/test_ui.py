"""`nomad-gpu ui` in a real Chromium, against a real Nomad cluster."""

import os
import re
import subprocess

import pytest
import urllib3
from playwright.sync_api import expect
from support.browser import NARROW, chromium, open_page, served
from support.cluster import device, job
from support.faulty_proxy import DROP, faulty_proxy
from support.laptop import Laptop
from support.on_demand import ON_DEMAND, batch, sized
from support.processes import nomad_gpu
from support.secured import printed_block, token

from nomad_gpu.sim.nomad.agent import wait_until

MARKUP = "<img/src=x/onerror=alert(1)>"


@pytest.fixture
def browser():
    with chromium() as browser:
        yield browser


def status_line_for_nobody(url):
    """The answer to another user of this machine."""
    port = urllib3.util.parse_url(url).port
    request = r"GET /view HTTP/1.0\r\nHost: localhost\r\n\r\n"
    script = f"exec 3<>/dev/tcp/127.0.0.1/{port}; printf '{request}' >&3; head -1 <&3"
    return subprocess.check_output(["bash", "-c", script], user=65534, cwd="/")


def place_on_card(piece):
    """Where the browser has drawn a piece, in eighths of its card."""
    own, card = piece.bounding_box(), piece.locator("xpath=../..").bounding_box()
    ends = own["x"] - card["x"], own["x"] + own["width"] - card["x"]
    return tuple(round(8 * each / card["width"]) for each in ends)


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_page_follows_a_job_a_reshaped_card_a_fault_and_a_lost_connection(cluster, browser):
    cluster.api.write("/v1/namespace/ml", {"Name": "ml", "Meta": {"gpu_limit": "1.5"}})
    with faulty_proxy(cluster.server) as proxy, served({"NOMAD_ADDR": proxy.address}) as ui:
        page = open_page(browser, ui.url, NARROW | {"height": 400})
        expect(page.get_by_text("No node offers an NVIDIA GPU")).to_be_visible()
        node = cluster.node("h100", "l4", remote_control=True, idle_after="5s", **ON_DEMAND)
        expect(page.locator(".piece.free[title]")).to_have_count(2)

        # A job arrives, and the H100 is divided for it.
        cluster.submit(batch(MARKUP, sized("40GB"), Namespace="ml"))
        expect(page.locator("#queue")).to_contain_text(re.compile(r"Needs 1 40GB.*Making", re.S))
        held = page.locator(".device .held")
        expect(held).to_contain_text(f"ML {MARKUP}")
        expect(page.locator("#queue")).to_contain_text("No job is waiting")
        (instance,) = node.gpus.read().cards[0].instances
        assert place_on_card(held) == (instance.start, instance.start + 4) == (4, 8)
        expect(page.locator("#teams")).to_contain_text(re.compile(r"Holds 0.43.*limit 1.5", re.S))
        assert page.locator("img").count() == 0

        # It is idle, and then at work.
        expect(page.locator(".device .idle")).to_be_visible()
        (allocation,) = cluster.running(MARKUP)
        held.click()
        details = page.locator("#device")
        expect(details).to_contain_text(re.compile(r"Held for \d.*idle for \d", re.S))
        node.gpus.set_load(cluster.on_gpu(allocation), gpu=60)
        expect(details.locator("li")).to_contain_text("60% busy")
        link = details.get_by_role("link", name="in Nomad").get_attribute("href")
        assert link == f"{proxy.address}/ui/allocations/{allocation['ID']}"
        page.keyboard.press("Escape")
        expect(details).to_have_count(0)

        # A sweep waits behind it, and a GPU fails, while the reader stays where they were.
        page.get_by_role("link", name="ml", exact=True).focus()
        page.evaluate("() => { scrollTo(0, 120); window.focused = document.activeElement }")
        sweep = batch("sweep", sized("80GB"), ParameterizedJob={"Payload": "forbidden"})
        cluster.submit(sweep)
        for _ in range(3):
            cluster.api.write("/v1/job/sweep/dispatch", {})
        node.gpus.xid(1, 119)
        expect(page.locator("#queue > ol > li")).to_contain_text(
            [re.compile(r"1-3\s+DE sweep \(3")]
        )
        expect(page.locator(".in-the-way")).to_contain_text(f"ml/{MARKUP}.main[0]")
        expect(page.locator(".faulty")).to_contain_text("Xid 119")
        expect(page.locator(".faulty code")).to_have_text(f"nomad-gpu reset --node {node.name} 1")
        assert page.evaluate("() => document.activeElement === focused && scrollY >= 120")
        assert page.evaluate("() => document.documentElement.scrollWidth") == NARROW["width"]
        top = Laptop(cluster).run("top --cluster").stdout
        assert re.search(r"1-3 +sweep \(3 jobs\)", top) and re.search(r"\nml +0.43 +0 ", top)

        page.get_by_label("Filter by team").fill("M")
        expect(page.locator("#queue")).to_contain_text("No job that suits the filters")
        expect(page.locator("#teams li")).to_have_count(1)
        page.get_by_label("Filter by node").fill("elsewhere")
        expect(page.locator("#nodes")).to_contain_text("No node suits the filters")
        page.get_by_text("Clear the filters").click()
        expect(page.get_by_label("Filter by team")).to_have_value("")
        expect(page.locator("#teams")).to_contain_text("GPU-hours held")

        # Nomad is lost and found, and then the page's own server is lost.
        proxy.trouble = lambda method, path: DROP
        expect(page.locator("#stale")).to_contain_text(re.compile("out of date.*reach Nomad", re.S))
        expect(held).to_be_visible()
        proxy.trouble = lambda method, path: None
        expect(page.locator("#stale")).to_have_count(0)
        page.route("**/view*", lambda route: route.fulfill(status=202))  # as after an absence
        expect(page.locator("#updating")).to_be_visible()
        expect(held).to_be_visible()
        page.unroute("**/view*")
        ui.terminate()
        expect(page.locator("#offline")).to_be_visible()
    assert (page.errors, ui.returncode, ui.printed.count("\n")) == ([], 0, 1)
    assert all(url.startswith(ui.url) for url in page.urls)
    assert {each.split()[0] for each in proxy.requests} == {"GET"}


def test_off_loopback_each_viewer_sees_only_what_their_own_token_may(secured, browser, tmp_path):
    cluster, token_file = secured, tmp_path / "token"
    cluster.api.write("/v1/namespace/ml", {"Name": "ml"})
    token_file.write_text(token(cluster, node=nomad_gpu("policy").stdout))
    viewer = token(cluster, anonymous=nomad_gpu("policy", "viewer").stdout)
    user = token(cluster, ml=nomad_gpu("policy", "user", "ml").stdout)
    node = cluster.node("l4", "l4", start=False)
    node.configure_plugin({"nomad": printed_block(cluster, node, token_file)})
    cluster.start_client(node)
    cluster.run(job("ours", device(), Namespace="ml"))
    cluster.run(job("rival", device(), Namespace="secret"))

    def answer(secret, more_headers=None):
        def once_checked():
            headers = {"X-Nomad-Token": secret, **(more_headers or {})}
            response = urllib3.request("GET", f"{ui.url}view", headers=headers)
            return response if response.status != 202 else None

        return wait_until("an answer", once_checked)

    def sign_in(secret):
        page = open_page(browser, ui.url)
        page.get_by_label("Secret ID").fill(f"\u201c{secret}\u201d ")
        page.keyboard.press("Enter")
        return page

    # The caller's token may do anything, and the anonymous policy may read everything.
    with served(cluster.env) as ui:
        assert "rival" in answer("").data.decode()
        assert answer("", {"X-Forwarded-For": "192.0.2.1"}).status == 401
        if os.geteuid() == 0:
            assert b" 401 " in status_line_for_nobody(ui.url)
    with served(cluster.env, host="0.0.0.0") as ui:
        for secret in ("", "''", "anonymous", "two words", "00000000-0000-0000-0000-000000000000"):
            refusal = answer(secret)
            assert refusal.status == 401 and node.name not in refusal.data.decode(), secret
        theirs, ours = sign_in(viewer), sign_in(user)
        expect(theirs.locator("#nodes")).to_contain_text("rival")
        expect(ours.locator("#nodes")).to_contain_text("another team")
        expect(ours.locator("#nodes")).to_contain_text("ours")
        expect(ours.locator("#hidden")).to_be_visible()
        expect(theirs.locator("#hidden")).to_have_count(0)
        ours.locator(".device:has(.team--1)").click()
        expect(ours.locator("#device")).to_contain_text("A job that your token hides")
        assert not re.search("rival|secret", ours.content())
        shown = ours.content() + theirs.content() + str(ours.urls + theirs.urls)

        # A colleague with the same rights is not shut out with a token that is deleted.
        accessors = cluster.api.get("/v1/acl/tokens", list)
        (accessor,) = (each["AccessorID"] for each in accessors if each["Policies"] == ["ml"])
        colleague = token(cluster, ml=nomad_gpu("policy", "user", "ml").stdout)
        statuses = {answer(colleague).status}
        cluster.api.write(f"/v1/acl/token/{accessor}", method="DELETE")
        form = ours.get_by_label("Secret ID")
        wait_until(
            "the refusal", lambda: statuses.add(answer(colleague).status) or form.is_visible()
        )
        assert statuses == {200}
        expect(ours.locator("#nodes")).to_have_count(0)
        theirs.get_by_text("Forget my token").click()
        expect(theirs.get_by_label("Secret ID")).to_be_visible()
    for secret in (viewer, user, cluster.env["NOMAD_TOKEN"]):
        assert secret not in shown + ui.printed
