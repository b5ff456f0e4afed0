"""The viewer in real browsers."""

import json
import re

import pytest

import axfuse as af
from axfuse.runtime.distributed.sharding import preview
from axfuse.tools.cli import main

pytest.importorskip("selenium")

from browsers import NARROW, WIDE, Keys, Page, start_chromium, start_firefox
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin


@pytest.fixture(
    scope="module",
    params=[start_chromium, pytest.param(start_firefox, marks=pytest.mark.slow)],
    ids=["chromium", "firefox"],
)
def browser(request):
    with request.param() as driver:
        yield Page(driver)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a dump, and fails the test if the page raises or loads anything."""

    def open_page(subject, size=WIDE):
        af.dump(subject, tmp_path / "graph.html")
        return browser.open((tmp_path / "graph.html").as_uri(), size)

    browser.errors.clear()
    yield open_page
    assert browser.value('performance.getEntriesByType("resource").length') == 0
    assert browser.errors == []


@pytest.fixture
def step(make_step):
    return make_step()[0]


def stage(page):
    return page.text("#changes h2")


def in_bytes(text):
    number, unit = re.match(r"([\d.]+) (B|KiB|MiB)", text).groups()
    return float(number) * 1024 ** ["B", "KiB", "MiB"].index(unit)


def test_a_click_explains_an_op_after_panning_and_zooming(show, step):
    page = show(step)
    page.select("contract+bias")
    page.press(Keys.ESCAPE)
    assert page.texts("#details h2") == []
    zoom = page.value("graph.camera.zoom")
    page.actions().drag_and_drop_by_offset(page.find("#graph"), 150, -120).perform()
    page.actions().scroll_from_origin(ScrollOrigin(page.find("#graph"), 150, -120), 0, -200).perform()
    page.wait_for(f"graph.camera.zoom > {zoom * 1.1}")
    page.actions().click().perform()
    for words in ("contract+bias", "K=16", "conftest.py:", "af.conv(x, w", "Never stored"):
        assert words in page.text("#details")
    assert page.text("#source") in [kernel.source for kernel in step.plan.kernels]


def test_a_narrow_window_is_usable_and_is_redrawn_when_widened(show, step):
    page = show(step, NARROW)
    page.wait_for_picture()
    assert all(map(page.in_sight, ["#search", "#fit", "#graph", "#peak", "#changes", "[aria-current=true]"]))
    assert page.find("#graph").size["width"] == 360 and page.find("#graph").size["height"] > 200
    zoom = page.value("graph.camera.zoom")
    page.resize(WIDE)
    page.wait_for(f"graph.camera.zoom > {zoom}")
    page.wait_for_picture()
    page.resize(NARROW)
    page.find("#search").send_keys("relu")
    page.find("#results [role=option]").click()
    assert "relu" in page.text("#details h2") and page.in_sight("#details h2")
    assert "relu" in dict(page.labels())
    assert page.value("document.documentElement.scrollWidth") == 360


def test_two_fingers_zoom(show, step):
    page = show(step, NARROW)
    zoom, gesture = page.value("graph.camera.zoom"), page.actions().w3c_actions
    for name, side in (("left", -1), ("right", 1)):
        finger = gesture.add_pointer_input("touch", name)
        finger.create_pointer_move(duration=0, x=40 * side, origin=page.find("#graph"))
        finger.create_pointer_down(button=0)
        finger.create_pointer_move(duration=0, x=80 * side, origin=page.find("#graph"))
        finger.create_pointer_up(button=0)
    gesture.perform()
    page.wait_for(f"Math.abs(graph.camera.zoom / {zoom} - 2) < 0.1")


@pytest.mark.parametrize("size", [WIDE, NARROW], ids=["wide", "narrow"])
def test_the_source_is_read_by_keyboard(show, step, size):
    page = show(step, size)
    page.select("contract_bias")
    title = page.text("#details h2")
    page.press("d")
    for _ in range(20):
        page.press(Keys.TAB)
        if page.value("document.activeElement.id") == "source":
            break
    page.press(Keys.LEFT, Keys.DOWN, Keys.DOWN)
    page.wait_for('document.getElementById("source").scrollTop > 0')
    assert (stage(page), page.text("#details h2")) == ("kernels", title)
    for each in map(page.find, ["#source", "#panel"]):
        assert each.get_property("scrollWidth") == each.get_property("clientWidth")


@pytest.mark.parametrize(
    ("size", "side", "drag", "key"),
    [(WIDE, "width", (-200, 0), Keys.RIGHT), (NARROW, "height", (0, -100), Keys.DOWN)],
    ids=["wide", "narrow"],
)
def test_the_panel_is_resized(show, step, size, side, drag, key):
    page = show(step, size)
    before = page.find("#panel").size[side]
    page.actions().drag_and_drop_by_offset(page.find("#divider"), *drag).perform()
    dragged = page.find("#panel").size[side]
    assert dragged == pytest.approx(before - sum(drag), abs=10)
    page.find("#divider").send_keys(key, key, Keys.LEFT)
    assert page.find("#panel").size[side] < dragged and stage(page) == "kernels"
    page.wait_for_picture()


def test_a_reason_leads_to_the_neighbour_and_back(show, step):
    page = show(preview(step, "N", 2, [(2, 8, 6, 6)]))
    page.select("contract_bias")
    first = page.text("#details h2")
    assert any("is a contraction" in reason for reason in page.listed("Not fused with what reads"))
    reason = page.text('[aria-label="Not fused with what reads from it"] p')
    page.find('[aria-label="Not fused with what reads from it"] button').send_keys(Keys.ENTER)
    assert page.text("#details h2") != first and page.value("document.activeElement.id") == "details"
    (back,) = [row for row in page.listed("Not fused with what it reads") if row.endswith(reason)]
    assert back.startswith(f"{first.lower()}:")
    page.select("multiply_subtract")
    assert "after the ranks have exchanged it" in page.text("#details")


def test_operands_are_in_order(show):
    x = af.placeholder({"N": None}, name="x")
    page = show([1 - x, x - 1, x * x])
    page.select("placeholder")
    name = page.text("#details h2").split()[0]
    assert {f"subtract 1.0, {name}", f"subtract {name}, 1.0"} <= set(dict(page.labels()))
    for call, operands in [("subtract 1.0", ["1.0", name]), (", 1.0", [name, "1.0"]), ("multiply", [name, name])]:
        page.select(call)
        assert [row.split()[0] for row in page.listed("Operands")] == operands


def test_a_selection_and_the_changes_show_together(show, step):
    page = show(step)
    page.click_button("simplify")
    page.select("relu")
    page.press(Keys.RIGHT)
    assert stage(page) == "fuse_conv_bias" and "relu" in page.text("#details h2")
    assert [row.split()[2] for row in page.listed("Added")] == ["contract+bias"]
    assert [row.split()[2] for row in page.listed("Removed")] == ["contract", "add"]
    assert all(map(page.in_sight, ['[aria-label^="Added"]', '[aria-label^="Removed"]', "#details h2"]))
    assert not page.find("#memory").is_displayed()
    page.find('[aria-label^="Removed"] button').click()
    assert stage(page) == "simplify" and "= contract " in page.text("#details h2")


def test_what_fills_memory(show, step):
    page = show(step)
    memory = json.loads(af.dump(step, format="json"))["memory"]
    assert page.texts("#bytes-axis span")[0] == "0 B" and len(page.texts("#bytes-axis span")) > 2
    assert page.texts("#kernel-axis span")[:2] == ["0", "1"]
    page.find("#lifetimes rect:not(.column)").click()
    assert page.text("#details h2").startswith(f"%{memory['temporaries'][0]['node']} ")
    assert "kernel void" in page.text("#source")

    page.click_button("What fills memory?")
    assert page.in_sight("#at-peak h3")
    assert sum(map(in_bytes, page.listed("Memory"))) == pytest.approx(step.plan.peak_bytes, rel=1e-3)
    buffers = page.listed("Alive at the peak")
    assert buffers == sorted(buffers, key=in_bytes, reverse=True)
    assert {"(input)", "(result)", "(temporary)"} <= {row.split()[-1] for row in buffers}
    assert [in_bytes(row) for row in buffers if 'variable "w"' in row] == [16 * 8 * 3 * 3 * 4]


def test_search_lists_its_matches_ignores_accents_and_is_cleared(show):
    x = af.placeholder({"N": None}, name="Entrée")
    page = show(af.tanh(af.tanh(x)))
    page.press("/", "tanh", Keys.DOWN, Keys.DOWN)
    assert [row.split()[2] for row in page.texts("#results > *")] == ["tanh", "tanh"] and page.in_sight("#results")
    assert page.text("#matches") == "2 of 2" and page.value("graph.matched.size") == 2
    assert page.text("[aria-selected=true]").startswith(page.text("#details h2"))
    page.press(Keys.ESCAPE)
    assert not page.find("#results").is_displayed() and page.value("graph.matched.size") == 0
    assert page.text("#matches") == page.find("#search").get_property("value") == ""

    page.press("/", "ENTREE")
    page.find("#results [role=option]").click()
    assert "Entrée" in page.text("#details h2") and page.value("graph.matched.size") == 1
    page.press(Keys.ESCAPE)
    assert "Entrée" in page.text("#details h2") and page.value("graph.matched.size") == 0


def test_search_finds_what_the_passes_removed(show):
    x = af.placeholder({"N": 3})
    page = show(af.tanh(af.stop_gradient(x)))
    page.press("/", "stopgradient")
    assert page.text("#matches") == "1 in input"
    page.press(Keys.ENTER)
    assert stage(page) == "input" and "stopgradient" in page.text("#details h2")


def test_an_onnx_model_is_searched_by_its_own_names(browser, tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        net (float[4, 2] features) => (float[4, 2] scores) <float[2] shift = {1.0, 2.0}> {
            [first] hidden = Add(features, shift)
            [second] squashed = Tanh(hidden)
            scores = Identity(squashed)
        }""")
    onnx.save(model, tmp_path / "net.onnx")
    assert main(["dump", str(tmp_path / "net.onnx"), "-o", str(tmp_path / "net.html")]) == 0
    page = browser.open((tmp_path / "net.html").as_uri())
    origins = {
        "features": 'the model\'s input "features"',
        "shift": 'the model\'s tensor "shift"',
        "hidden": 'node "first" (Add)',
        "scores": 'node "second" (Tanh)',
    }
    for name, origin in origins.items():
        page.select(name)
        assert (stage(page), page.listed("Made at")) == ("kernels", [origin])
        assert name in page.listed("Names in the model")


def test_the_address_holds_the_place(show, step):
    page = show(step)
    page.select("relu")
    in_kernel, shared = page.text("#details"), page.driver.current_url
    page.click_button("fuse_conv_bias")
    in_pass = page.text("#details")
    page.driver.refresh()
    assert (stage(page), page.text("#details")) == ("fuse_conv_bias", in_pass)
    page.driver.back()
    page.wait_for("showsKernels(place.stage)")
    assert page.text("#details") == in_kernel
    page.driver.back()
    page.wait_for("place.item === null")
    assert page.open(shared).text("#details") == in_kernel and "relu" in dict(page.labels())
    for stale in ("#stage=gone&node=1", "#stage=kernels&node=99999", "#stage=kernels&kernel=%"):
        page.open(shared.partition("#")[0] + stale)
        assert stage(page) == "kernels" and page.texts("#details h2") == []


def test_a_tall_kernel_opens_with_labels(show):
    y = x = af.placeholder({"N": 8})
    for _ in range(40):
        y = af.tanh(y)
    page = show(af.executor(y, x))
    page.click_button("kernel 0")
    labels = dict(page.labels())
    assert labels["tanh"] >= 10 and "kernel 0" in labels


def test_counts_agree_with_their_nouns(show, step):
    page = show(step)
    page.click_button("fuse_conv_bias")
    assert page.text("#changes p").endswith(" nodes after 1 rewrite.")
    assert show(af.placeholder({"N": None})).text("#changes p") == "1 node as built."


def test_names_stay_text(show, make_step, awkward_name):
    page = show(make_step(awkward_name, awkward_name)[0])
    page.press("/", "placeholder", Keys.ENTER)
    assert awkward_name.replace("\n", "\\n").replace("\0", "\\x00") in page.text("#details h2")
    assert page.texts("#injected") == []


def test_search_reaches_every_panel_of_a_large_graph(show):
    y = x = af.placeholder({"N": None})
    for _ in range(400):
        y = af.tanh(y) + x
    page = show(y)
    page.press("/", "tanh", Keys.UP)
    assert page.text("#matches") == "400 of 400"
    page.find('[aria-label="Read by"] button').click()
    page.find('[aria-label="Operands"] button:last-child').click()
    assert page.text("#details h2") == "%0 = placeholder"


def test_a_plan_without_kernels(show):
    empty = af.placeholder({"N": 0})
    page = show(af.executor(empty + 1, empty))
    page.find("#lifetimes").click()
    assert "0 kernels" in page.text("#changes")
