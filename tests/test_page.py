"""The page at `/`, in Chromium. Replies with given text come from an intercepted route; the rest are the server's."""

import json
import re

import pytest
from playwright.sync_api import expect

from conftest import write_files

CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
MARKUP_NAME = f"qwen3{MARKUP}"
MARKDOWN = """# Title

Some **bold**, *slanted*, ***both***, ~~struck~~ and `a < b` text, with snake_case_name, 2*3*4 and \\*stars\\*.

1. First
   - Inner
     - Innermost

2. Second

> Quoted [link](https://example.com/a_(b)), and https://example.com/bare.

| Name | Size |
|---|--:|
| a \\| b | 12 |

---

```python
if a < b:
    print("**not bold**")
```
"""


@pytest.fixture(scope="module")
def url(serve, tiny_models):
    with serve(tiny_models / "smol", tiny_models / "qwen3", "--served-model-name", "smol", MARKUP_NAME) as server:
        yield server.url


@pytest.fixture
def failures():
    """The failed requests that a test expects, each as Chromium words it on the console."""
    return []


@pytest.fixture
def blank_page(browser, failures):
    """Fails any test in which the page logs an error, opens an alert or asks another origin for anything."""
    context = browser.new_context(color_scheme="light", permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(10_000)
    page = context.new_page()
    problems, requests = [], []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append("an alert"), dialog.dismiss()))
    context.on("request", lambda request: requests.append(request.url))
    yield page
    base = page.url
    context.close()
    assert [problem for problem in problems if not any(failure in problem for failure in failures)] == []
    assert [request for request in requests if not request.startswith(base)] == []


@pytest.fixture
def page(blank_page, url):
    blank_page.goto(url)
    expect(blank_page.locator("#status")).to_have_text("Connected")
    blank_page.locator("#first-model").select_option("smol")
    return blank_page


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def answer_with(page, *chunks, route=CHAT):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in chunks) + "data: [DONE]\n\n"
    page.route(route, lambda request: request.fulfill(content_type="text/event-stream", body=body))


def configure(page, **settings):
    page.get_by_role("button", name="Settings").click()
    for name, value in settings.items():
        page.locator(f"#settings [name={name}]").fill(str(value))
    page.get_by_role("button", name="Settings").click()


def submit(page, prompt):
    page.get_by_label("Message").fill(prompt)
    page.get_by_label("Message").press("Enter")


def ask(page, prompt="Hello"):
    """Waits for the replies, and returns the bodies of the requests."""
    bodies = []

    def record(request):
        if request.method == "POST":
            bodies.append(request.post_data_json)

    page.on("request", record)
    submit(page, prompt)
    expect(page.locator("#send")).to_be_visible()
    page.remove_listener("request", record)
    return bodies


def test_a_chat_streams_with_its_settings_and_history(page):
    settings = dict(temperature=0, top_p=0.9, top_k=40, min_p=0.05, repetition_penalty=1.1, max_tokens=12, seed=7)
    configure(page, system="Be brief.", **settings)
    [request] = ask(page)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    assert request == {"model": "smol", "messages": messages, **settings, **streaming}
    expect(page.locator(".answer")).not_to_be_empty()
    notes = [re.compile(note) for note in ["^12 tokens$", r"\d m?s to first token", r"\d tokens/s", "length limit"]]
    expect(page.locator(".reply footer span")).to_have_text(notes)

    [request] = ask(page, "Go on")
    assert [message["role"] for message in request["messages"]] == ["system", "user", "assistant", "user"]
    page.get_by_role("button", name="New chat").click()
    [request] = ask(page)
    assert request["messages"] == messages


def test_blank_settings_are_left_out_and_invalid_ones_are_shown(page):
    answer_with(page, chunk("stop", content="Hi"))
    configure(page, top_p=2)
    assert ask(page) == []
    expect(page.get_by_label("Top-p")).to_be_focused()
    page.get_by_role("button", name="Reset").click()
    [request] = ask(page)
    assert set(request) == {"model", "messages", "stream", "stream_options"}


def test_two_models_answer_side_by_side_and_feed_the_charts(page):
    configure(page, max_tokens=16, temperature=0)
    page.get_by_role("button", name="Compare").click()
    assert [request["model"] for request in ask(page)] == ["smol", MARKUP_NAME]
    expect(page.locator(".reply footer")).to_contain_text(["tokens/s", "tokens/s"])
    left, right = (reply.bounding_box() for reply in page.locator(".reply").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]

    expect(page.locator("#throughput dd")).to_have_text(re.compile(r"\d tokens/s"))
    expect(page.locator("#kv dd")).to_have_text(re.compile(r"\d%"))
    for measure in ["First token", "Between tokens", "Whole request"]:
        page.get_by_label("Latency measure").select_option(label=measure)
        expect(page.locator("#latency dd")).to_have_text([re.compile(r"\d m?s")] * 3)
    expect(page.locator(".chart polyline")).to_have_count(5)


def test_each_side_keeps_its_own_history(page):
    def say_own_name(route):
        route.fulfill(body=f"data: {json.dumps(chunk('stop', content=route.request.post_data_json['model']))}\n\n")

    page.route(CHAT, say_own_name)
    page.get_by_role("button", name="Compare").click()
    ask(page)
    assert [request["messages"][1]["content"] for request in ask(page)] == ["smol", MARKUP_NAME]


def test_the_charts_show_the_servers_numbers_across_a_restart(page):
    def report(time, tokens):
        percentiles = {"p50": 0.02, "p95": 0.15, "p99": 0.4}
        model = {"name": "smol", "running": 2, "waiting": 1, "requests_total": 9, "kv_pages_used": 16, "kv_pages": 64}
        model |= {"generation_tokens_total": tokens, "time_to_first_token": percentiles}
        page.route("**/v1/stats", lambda route: route.fulfill(json={"time": time, "models": [model]}))

    values = page.locator(".legend dd")
    report(time=10, tokens=1000)
    expect(page.locator("#kv dd")).to_have_text("25%")
    report(time=12, tokens=1100)
    expect(values).to_have_text(["50 tokens/s", "20 ms", "150 ms", "400 ms", "25%"])
    report(time=13, tokens=5)
    expect(values).to_have_text(["–", "20 ms", "150 ms", "400 ms", "25%"])


def test_markdown(page):
    answer_with(page, chunk("stop", content=MARKDOWN))
    ask(page)
    code = 'if a < b:\n    print("**not bold**")'
    for selector, texts in {
        "h3": ["Title"],
        "strong": ["bold", "both"],
        "em": ["slanted", "both"],
        "del": ["struck"],
        "p > code": ["a < b"],
        "ol > li > p": ["First", "Second"],
        "ol ul ul li": ["Innermost"],
        "blockquote a": ["link", "https://example.com/bare"],
        "th": ["Name", "Size"],
        "td": ["a | b", "12"],
        "hr": [""],
        "pre": [code],
    }.items():
        assert page.locator(f".answer {selector}").all_text_contents() == texts, selector
    expect(page.locator(".answer")).to_contain_text("snake_case_name, 2*3*4 and *stars*.")
    expect(page.get_by_role("link", name="link")).to_have_attribute("href", "https://example.com/a_(b)")
    expect(page.get_by_role("link", name="link")).to_have_attribute("rel", "noopener noreferrer")
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == code


def test_half_finished_markdown_shows_while_it_streams(page):
    # An intercepted route answers all at once, so this stream is fed from the test.
    page.evaluate("""() => {
        const body = new ReadableStream({ start: (controller) => (window.stream = controller) });
        const realFetch = fetch;
        window.fetch = async (url, options) => (options.body ? new Response(body) : realFetch(url, options));
    }""")

    def feed(data):
        page.evaluate("bytes => stream.enqueue(new Uint8Array(bytes))", list(data))

    def event(text, finish_reason=None):
        return f"data: {json.dumps(chunk(finish_reason, content=text), ensure_ascii=False)}\n\n".encode()

    submit(page, "Hello")
    feed(event("Some **bo"))
    expect(page.locator(".answer")).to_have_text("Some **bo")
    feed(event("ld**\n\n```js\nlet a"))
    expect(page.locator(".answer strong")).to_have_text("bold")
    expect(page.locator(".answer pre")).to_have_text("let a")
    page.get_by_role("button", name="Copy").focus()
    last = event(" = 'é';\n```", "stop")
    inside_a_character = last.index("é".encode()) + 1
    feed(last[:inside_a_character])
    feed(last[inside_a_character:])
    expect(page.locator(".answer pre")).to_have_text("let a = 'é';")
    expect(page.get_by_role("button", name="Copy")).to_be_focused()


def test_every_prefix_renders_as_it_would_whole(page):
    first_difference = """async (text) => {
        const { MarkdownView } = await import("./page/markdown.js");
        const streamed = document.createElement("div");
        const view = new MarkdownView(streamed);
        for (let end = 1; end <= text.length; end++) {
            const whole = document.createElement("div");
            new MarkdownView(whole).append(text.slice(0, end));
            view.append(text[end - 1]);
            if (!streamed.isEqualNode(whole)) return text.slice(0, end);
        }
    }"""
    assert page.evaluate(first_difference, MARKDOWN * 2) is None


def test_hostile_markdown_is_quick_and_shallow(page):
    measure = """async (piece) => {
        const { MarkdownView } = await import("./page/markdown.js");
        const root = document.createElement("div");
        const start = performance.now();
        new MarkdownView(root).append(piece.repeat(100_000 / piece.length) + "x");
        return [performance.now() - start, root.querySelector("* > ".repeat(60) + "*") !== null];
    }"""
    for piece in [
        ">",
        "- ",
        "*a ",
        "**a *",
        "[",
        "[a](",
        "](",
        "`",
        "`a``",
        " ",
        "#",
        "|",
        "|-\n",
        "<http:",
        "http://(",
    ]:
        milliseconds, too_deep = page.evaluate(measure, piece)
        assert milliseconds < 2000 and not too_deep, piece


def test_markup_shows_as_text(page):
    page.locator("#first-model").select_option(MARKUP_NAME)
    answer_with(page, chunk(reasoning_content=MARKUP), chunk(content=MARKUP), {"error": {"message": MARKUP}})
    ask(page, MARKUP)
    expect(page.locator(".reasoning .markdown")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    for part in [".prompt", ".reasoning .markdown", ".answer", ".reply .error"]:
        expect(page.locator(part)).to_have_text(MARKUP, use_inner_text=True)
    for part in [".model-name", "#first-model :checked", "#charted-model :checked"]:
        expect(page.locator(part)).to_have_text(MARKUP_NAME)
    expect(page.locator("b, [onerror]")).to_have_count(0)


def test_only_web_and_mail_links_are_live_and_no_image_loads(page, url):
    dead = "[a](javascript:alert(1)) [b](JaVaScRiPt:alert(1)) <javascript:alert(1)> ![c](data:image/png,x) [d](v1/x)"
    answer_with(page, chunk("stop", content=f"{dead}\n\n![picture]({url}/page/icon.svg) [mail](mailto:a@example.com)"))
    ask(page)
    expect(page.locator(".answer p").first).to_have_text(dead)
    expect(page.locator(".answer a")).to_have_text(["picture", "mail"])
    expect(page.locator(".answer img")).to_have_count(0)


def test_refusals_and_broken_streams_are_explained(page, failures):
    failures.append("status of 429")
    busy = {"status": 429, "headers": {"Retry-After": "3"}, "json": {"error": {"message": MARKUP}}}
    page.route(CHAT, lambda route: route.fulfill(**busy))
    ask(page)
    expect(page.locator(".reply .error")).to_have_text(f"{MARKUP} (Try again in 3 s.)")
    answer_with(page, chunk(content="Half"))
    [request] = ask(page, "Again")
    assert request["messages"] == [{"role": "user", "content": "Again"}]
    expect(page.locator(".reply .error").last).to_contain_text("before the reply was finished")


def test_stop_aborts_the_request(page):
    held = []
    page.route(CHAT, lambda route: held.append(route))
    with page.expect_request(CHAT):
        submit(page, "Hello")
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply footer")).to_have_text("Stopped")
    held[0].abort()


def test_enter_does_not_send_with_shift_or_during_composition(page):
    message = page.get_by_label("Message")
    message.fill("にほん")
    message.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    message.press("Shift+Enter")
    expect(message).to_have_value("にほん\n")
    expect(page.locator(".turn")).to_have_count(0)


def test_the_page_follows_the_server_through_an_outage_and_a_change_of_models(page, failures):
    failures.append("ERR_CONNECTION_REFUSED")
    page.route("**/v1/stats", lambda route: route.abort("connectionrefused"))
    models = []
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
    expect(page.locator("#banner")).to_contain_text("cannot be reached")
    page.unroute("**/v1/stats")
    expect(page.locator("#model-hint")).to_contain_text("No model")
    expect(page.locator("#banner")).to_be_hidden()

    models += [{"id": "bert", "task": "embedding"}, {"id": "base", "task": "generation", "can_chat": False}]
    page.route("**/v1/stats", lambda route: route.fulfill(json={"time": 0, "models": []}))
    expect(page.locator("#first-model option")).to_have_text(["base"])
    expect(page.locator("#model-hint")).to_contain_text("continue your text")
    answer_with(page, {"choices": [{"text": " a time", "finish_reason": "stop"}]}, route="**/v1/completions")
    [request] = ask(page, "Once upon")
    assert request["prompt"] == "Once upon"
    expect(page.locator(".answer")).to_have_text("a time")


def test_the_page_asks_for_the_key(blank_page, serve, tiny_models, failures):
    failures.append("status of 401")
    page = blank_page
    with serve(tiny_models / "smol", "--api-key", "sesame") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("did not accept")).to_be_visible()
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_be_hidden()
        page.reload()
        expect(page.locator("#status")).to_have_text("Connected")
        configure(page, max_tokens=4)
        ask(page)
        expect(page.locator(".reply footer")).to_contain_text("tokens/s")
        assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")
        # The page still polls while this server stops.
        failures.append("net::ERR_")


def test_the_theme_follows_the_system_until_toggled(page):
    def is_dark():
        color = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return max(map(int, re.findall(r"\d+", color))) < 64

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Dark theme").click()
    assert not is_dark()
    page.reload()
    assert not is_dark()


def test_nothing_overflows_a_phone(page):
    def overflowing():
        panes = page.locator("html, #transcript, #settings, .panels")
        return panes.evaluate_all("all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.id || e.tagName)")

    page.set_viewport_size({"width": 320, "height": 640})
    wide = f"{'w' * 200}\n\n```\n{'code ' * 50}\n```\n\n{'|cell' * 30}\n{'|-' * 30}"
    answer_with(page, chunk("stop", content=MARKDOWN + wide))
    page.get_by_role("button", name="Compare").click()
    assert overflowing() == []
    ask(page, "w" * 200)
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert overflowing() == []
    page.get_by_role("button", name="Metrics").click()
    expect(page.locator("#throughput svg")).to_be_in_viewport()
    assert overflowing() == []


def test_an_answer_shows_its_passages_as_text_and_a_block_is_named(blank_page, hone, serve, mock, tmp_path):
    config = "rails: {input: {flows: [regex check input]}, config: {regex_detection: {input: {words: [swordfish]}}}}"
    write_files(tmp_path, {"rails/config.yml": config, "a.txt": f"The canteen opens at seven. {MARKUP}"})
    hone("index", tmp_path / "a.txt", "-o", tmp_path / "kb")
    page, mock.reply = blank_page, lambda *_: "The canteen opens at seven."
    with serve(mock.url, "--index", tmp_path / "kb", "--rails", tmp_path / "rails") as server:
        page.goto(server.url)
        expect(page.locator("#status")).to_have_text("Connected")
        ask(page, "When does the canteen open?")
        expect(page.locator(".answer")).to_have_text("The canteen opens at seven. [1]")
        expect(page.locator(".citation summary")).to_have_text("[1] a.txt")
        expect(page.locator(".citation blockquote")).to_contain_text(MARKUP)
        ask(page, "swordfish")
        expect(page.locator(".notice")).to_have_text("Blocked by a rail")
        # Its polling would fail once the server has gone.
        page.close()
