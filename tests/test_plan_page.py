"""The page of `castiron plan --html`, in headless Chromium."""

import json
import shutil

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright

from castiron import CastironError
from castiron.cli import castiron
from castiron.machine import format_bytes
from castiron.report.page import write_page
from castiron.runtime.blueprint import Blueprint, LoadOptions
from castiron.runtime.compile import compile

HOSTILE = "</script><img src=x onerror=alert(1)><!--<script>{{ 7 * 7 }}{% raw %}&amp;\"'"
LLAMA_70B = dict(
    model_type="llama",
    vocab_size=128256,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    max_position_embeddings=8192,
)
MODES = pytest.mark.parametrize("flags", [[], ["--train", "--batch-tokens", 128]], ids=["generate", "train"])


def plan(*arguments):
    return CliRunner().invoke(castiron, ["plan", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "plan.html"


@pytest.fixture
def page(browser, file):
    """Fails its test if anything else is requested, logged, thrown or asked."""
    page, events = browser.new_page(viewport={"width": 1280, "height": 1100}), []
    page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error.stack))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    yield page
    page.close()
    assert events == []


@pytest.fixture
def draw(page, file):
    """Opens the page of these arguments, and gives their JSON plan."""

    def draw(*arguments):
        result = json.loads(plan(*arguments, "--html", file, "--json"))
        show(page, file)
        return result

    return draw


def show(page, file):
    page.goto(file.as_uri())
    page.wait_for_selector("#time-axis .tick")


def rows(page, selector):
    """The cells' text, from every page of a table."""
    return page.locator(selector).evaluate("""(table) => {
        const found = [], next = table.querySelector(".pager button:last-child");
        for (;; next.click()) {
            for (const row of table.querySelectorAll("tbody tr")) found.push([...row.cells].map((c) => c.innerText));
            if (next.disabled) return found;
        }
    }""")


def number(text):
    return 0 if text == "\N{EN DASH}" else float(text.replace(",", ""))


def card(page):
    terms, values = (page.locator(f"#spec {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return {"name": page.inner_text("#spec strong")} | dict(zip(terms, values, strict=True))


def offsets_shown(page, region):
    page.evaluate("new Promise(requestAnimationFrame)")
    ticks = page.locator(f"#band-{region} .tick").all_inner_texts()
    return number(ticks[0]), number(ticks[-1])


def hover_largest(page, result, region):
    """Points where the JSON plan says that the region's largest buffer is, and gives that buffer."""
    start, size = result["regions"][region].values()
    owners = [each for each in result["buffers"] if each["bytes"] and not each["alias_of"]]
    inside = [each for each in owners if start <= each["offset"] < start + size]
    buffer = max(inside, key=lambda each: each["bytes"] * (each["last_use"] + 1 - each["first_use"]))
    x = (buffer["first_use"] + buffer["last_use"] + 1) / 2 / len(result["kernels"])
    y = (buffer["offset"] + buffer["bytes"] / 2 - start) / size
    canvas = page.locator(f"#band-{region} canvas")
    box = canvas.bounding_box()
    canvas.hover(position={"x": x * box["width"], "y": y * box["height"]})
    return buffer


@MODES
def test_hovering_shows_the_spec(page, draw, llama, flags):
    result = draw(llama, *flags)
    for region in ("weights", "state", "transient"):
        buffer = hover_largest(page, result, region)
        spec, layout = card(page), buffer["layout"]
        assert [spec[field] for field in ("name", "role", "dtype")] == [buffer[f] for f in ("name", "role", "dtype")]
        assert spec["at most"] == " \N{MULTIPLICATION SIGN} ".join(map(str, buffer["shape"]))
        assert spec["layout"] == ("panels({rows}, {run})".format(**layout) if layout else "row-major")
        assert spec["offset"] == f"{buffer['offset']:,}"
        assert spec["bytes"] == f"{buffer['bytes']:,} ({format_bytes(buffer['bytes'])})"
        assert [spec["first use"], spec["last use"]] == [
            result["kernels"][buffer[f]] for f in ("first_use", "last_use")
        ]
        start, size = result["regions"][region].values()
        assert offsets_shown(page, region) == (start, start + size)
    page.hover("h1")
    expect(page.locator("#spec")).to_be_hidden()


@MODES
def test_tables_match_the_json(page, draw, llama, flags):
    result = draw(llama, *flags)
    spans = [[number(start), number(end)] for _, start, end, _ in rows(page, "#layer-spans")[1:]]
    assert spans == [list(layer.values()) for layer in result["layers"]]

    listed = {}
    page.check("#aliases")
    for layer in page.locator("#layer-spans button.name").all():
        layer.click()
        listed |= {name: (role, number(offset)) for name, role, _, offset, *_ in rows(page, "#layer-buffers")}
    assert listed == {b["name"]: (b["role"], b["offset"]) for b in result["buffers"] if b["offset"] is not None}

    if flags:
        page.select_option("#segment", "")
    kernels = rows(page, "#kernel-list")
    assert [(number(index), name) for index, _, name, *_ in kernels] == list(enumerate(result["kernels"]))
    absorbed = {buffer: name for _, _, name, _, buffers in kernels for buffer in buffers.split()}
    assert absorbed == {
        b["name"]: b["absorbed_by"] for b in result["buffers"] if b["absorbed_by"] and not b["alias_of"]
    }
    page.fill("#kernel-search", "layers.0.proj_output ADD")
    assert rows(page, "#kernel-list")[0][2:4] == ["layers.0.residual1", "matmul\nadd"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--context", 200, "--cache-tokens", 500, "--weights", "q8_0"],
        ["--train", "--batch-tokens", 300, "--context", 100, "--lora", 4, "--recompute"],
    ],
    ids=["generate", "train"],
)
def test_growth_is_of_real_plans(page, draw, llama, flags):
    drawn = draw(llama, *flags)
    points = page.locator("#growth tbody tr").all()
    assert len(points) >= 8
    for point in points:
        result = json.loads(plan(llama, *flags, *point.locator("code").inner_text().split(), "--json"))
        assert point.locator("b").get_attribute("title") == f"{result['total_bytes']:,} bytes"
        assert format_bytes(result["regions"]["transient"]["bytes"]) in point.locator("td").all_inner_texts()
        assert (point.get_attribute("class") == "current") == (result == drawn)


def test_zoom_pan_and_search(page, draw, llama):
    buffers = {each["name"]: each for each in draw(llama)["buffers"]}
    start, stop = whole = offsets_shown(page, "transient")
    page.click("#zoom-in")
    low, high = offsets_shown(page, "transient")
    assert high - low == (stop - start) / 2

    box = page.locator("#band-transient canvas").bounding_box()

    def drag(first, second):
        for share, act in ((first, page.mouse.down), (second, page.mouse.up)):
            page.mouse.move(box["x"] + share * box["width"], box["y"] + share * box["height"])
            act()

    drag(0.1, 0.9)
    assert offsets_shown(page, "transient") == (start, start + high - low)
    page.click("#reset")
    assert offsets_shown(page, "transient") == whole
    page.keyboard.down("Shift")
    drag(0.5, 0.75)
    page.keyboard.up("Shift")
    assert offsets_shown(page, "transient") == pytest.approx(((start + stop) / 2, high), abs=(stop - start) / 100)

    page.fill("#search", "k_rope")
    expect(page.locator("#matches")).to_have_text("2 found")
    page.press("#search", "Shift+Enter")
    assert card(page).items() >= {"name": "layers.1.k_rope", "absorbed by": "layers.1.q_rope"}.items()
    page.fill("#search", "lm_head")
    page.press("#search", "Enter")
    assert card(page)["alias"] == "of token_embedding"
    page.click("#layer-buffers >> text=layers.0.residual1")
    assert card(page)["shape"] == "tokens \N{MULTIPLICATION SIGN} 64"
    low, high = offsets_shown(page, "transient")
    assert low <= buffers["layers.0.residual1"]["offset"] < high


def test_the_theme_follows_the_system_and_the_button(page, draw, llama):
    draw(llama)
    colour = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) != light
    page.click("#theme")
    assert page.evaluate(colour) == light


@MODES
def test_a_profile_puts_the_worst_gap_first(page, draw, edited, flags):
    folder = edited()
    (folder / "model.safetensors").unlink()
    result = draw(folder, *flags, "--profile", "--random-weights")
    assert page.locator("#trials table").count() == (1 if flags else 2)
    for summed in (True, False):
        page.set_checked("#summed", summed)
        gaps = {name: list(map(number, times)) for name, *times, _, _ in rows(page, "#trials > div >> nth=0")}
        losses = [lost for lost, *_ in gaps.values()]
        assert losses == sorted(losses, reverse=True) and losses[0] > 0
        for lost, seconds, *floors in gaps.values():
            assert lost == pytest.approx(max(seconds - max(floors), 0), abs=0.002)
        assert gaps["attn_output" if summed else "layers.0.attn_output"][1] > 0
    assert gaps.keys() <= set(result["kernels"]) and any(computing for _, _, computing, _ in gaps.values())


def test_a_folder_name_stays_text(page, draw, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / HOSTILE)
    draw(folder)
    assert page.inner_text("h1") == str(folder) and page.title().startswith(str(folder))
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_buffer_names_stay_text(page, file, llama):
    compiled = Blueprint.read(llama, LoadOptions()).compiled
    graph, name = compiled.schedule.graph, f"layers.0.{HOSTILE}"

    def renamed(old):
        return name if old == "layers.0.residual1" else old

    def edited(record, *fields):
        return record._replace(**{field: tuple(map(renamed, getattr(record, field))) for field in fields})

    graph.buffers = {renamed(old): spec._replace(name=renamed(old)) for old, spec in graph.buffers.items()}
    graph.nodes = [edited(node, "inputs", "outputs") for node in graph.nodes]
    graph.buffers = {each: spec for each, spec in graph.buffers.items() if spec.role != "scratch"}
    write_page(file, compile(graph, compiled.backend, compiled.bounds), HOSTILE, HOSTILE)
    show(page, file)
    page.fill("#search", "onerror")
    page.press("#search", "Enter")
    assert card(page)["name"] == name and page.inner_text("#summary").endswith(HOSTILE)
    assert name in [row[0] for row in rows(page, "#layer-buffers")]
    assert name in [row[2] for row in rows(page, "#kernel-list")]
    assert page.locator("img, #growth, #profile").count() == 0
    assert page.get_attribute("meta[http-equiv]", "content").startswith("default-src 'none'")


def test_eighty_layers_of_training(page, draw, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    result = draw(tmp_path, "--train", "--memory", "4T")
    assert len(rows(page, "#layer-spans")) == 1 + 80
    assert page.locator("#kernel-list tbody tr").count() < 100 < len(result["kernels"])
    inked = "(canvas) => canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)"
    assert [canvas.evaluate(inked) for canvas in page.locator("canvas").all()] == [True] * 6
    buffer = hover_largest(page, result, "weights")
    assert card(page)["name"] == buffer["name"]
    last = next(each for each in result["buffers"] if each["name"] == "layers.79.mlp_up_out")
    page.fill("#search", last["name"])
    page.press("#search", "Enter")
    assert card(page)["offset"] == f"{last['offset']:,}"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--profile"], "--profile needs --html"),
        (["--html", "absent/plan.html"], "in a folder that exists"),
        (["--html", "."], "Give a file's name"),
        (["--html", "config.json"], "is not an .html file"),
        (["--html", "x" * 300], "Cannot write"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_read(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(CastironError, match=message):
        plan("./nowhere", *flags)
    assert [each.name for each in tmp_path.iterdir()] == ["config.json"]


def test_a_page_is_replaced_whole_or_not_at_all(llama, file, monkeypatch):
    file.write_text("old")

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(CastironError, match="No space left"):
        patch.setattr("os.fsync", fail)
        plan(llama, "--html", file)
    assert file.read_text() == "old"
    assert plan(llama, "--html", file) == ""
    assert file.read_text().startswith("<!doctype html>") and list(file.parent.iterdir()) == [file]
