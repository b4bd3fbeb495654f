"""The dashboard, in headless Chromium."""

import hashlib
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import prism
from tests import support
from tests.namespaces import PRISM
from tests.services.support import Api, check_sum, eventually, first_line, inputs, running, seated

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=support.program("chromium")).new_page()
        page.set_default_timeout(60_000)
        errors = []
        page.on("pageerror", errors.append)
        page.on("console", lambda m: "Content Security Policy" in m.text and errors.append(m.text))
        yield page
        assert errors == []


def test_watching_and_driving_a_cluster(page, tmp_path):
    environment = support.ENVIRONMENT | {"PRISM_TOKEN": "open-sesame"}
    with running(*PRISM, "up", "2x2", "--listen", "127.0.0.1:0", env=environment) as up:
        address, fetched = first_line(up), []
        api = Api(address)
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(api.address)
        expect(page.locator("#state")).to_have_text("ready")
        expect(page.locator(".member.switch.ready")).to_have_count(3)
        expect(page.locator(".member.rank.absent")).to_have_count(4)

        page.locator("#loss").fill("10")
        expect(page.locator("#message")).to_contain_text("token")
        expect(page.locator("#loss-value")).to_have_text("0%")
        page.locator("#token").fill("wrong")
        page.locator("#token").press("Enter")
        page.locator("#capture").click()
        expect(page.locator("#token-form")).to_be_visible()
        page.goto(address)
        expect(page).to_have_url(f"{api.address}/")

        group = "<img src=x onerror=boom()>"
        with seated(address, 4, group=group) as ranks:
            expect(page.locator(".member.rank.ready")).to_have_count(4)

            def while_reducing(condition):
                eventually(lambda: len(check_sum(ranks, 20_000)) and condition())

            table = page.locator("#operations")
            digest = hashlib.sha256(inputs(4, 20_000)[1]).hexdigest()[:16]
            while_reducing(lambda: digest in table.text_content())
            expect(table).to_contain_text(group)

            with ThreadPoolExecutor(3) as pool:
                arrays, _ = inputs(4, 10)
                for rank in (0, 1, 3):
                    pool.submit(ranks[rank].allreduce, arrays[rank])
                try:
                    expect(page.locator(".awaited")).to_have_attribute("data-name", "rank2")
                    expect(page.locator("#waiting")).to_contain_text("rank 2 under leaf1")
                finally:
                    ranks[2].allreduce(arrays[2])
            expect(page.locator("#waiting")).to_be_hidden()

            page.locator("#loss-where").select_option("leaf1")
            page.locator("#loss").fill("10")
            eventually(lambda: page.title() and api("/faults")["leaf1"]["loss"] == 0.1)
            assert api("/faults")["leaf0"]["loss"] == 0
            edge = page.locator(".edge[data-name=rank3]")
            while_reducing(lambda: re.search(r"↑ [0-9.]+ .B/s.*% lost", edge.text_content()))
            assert "lost" not in page.locator(".edge[data-name=rank0]").text_content()

            page.locator("#capture-seconds").select_option("1")
            page.locator("#loss").fill("0")
            downloads = []
            page.on("download", lambda download: downloads.append(download))
            page.locator("#capture").click()
            while_reducing(lambda: page.title() and downloads)
            downloads[0].save_as(tmp_path / "saved.pcap")
            assert "PASS" in support.prism("verify", tmp_path / "saved.pcap").stdout

        assert {url.removeprefix("blob:")[: len(api.address)] for url in fetched} == {api.address}
        up.send_signal(signal.SIGINT)
        expect(page.locator("#state")).to_have_text("the manager does not answer")


def test_a_page_from_another_origin_cannot_drive_it(page, tmp_path):
    serve = PRISM[0], "-um", "http.server", "--bind", "127.0.0.1", "0"
    with prism.Cluster("1") as cluster, running(*serve, cwd=tmp_path) as other:
        page.goto(re.search(r"http://[0-9.:]+", first_line(other))[0])
        with page.expect_event("requestfailed"):
            page.evaluate(
                "url => fetch(url, {method: 'PUT', body: 'loss: 1'}).catch(() => null)",
                f"{cluster.address}/faults",
            )
        assert Api(cluster.address)("/faults")["root"]["loss"] == 0
        with page.expect_response(re.compile("/capture")) as answer:
            page.evaluate("url => { location = url }", f"{cluster.address}/capture")
        assert answer.value.status == 403
