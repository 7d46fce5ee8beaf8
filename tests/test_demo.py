import http.client
import json
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import metajax as mj
from metajax.apps.demo.answers import DrawingClassifier
from metajax.apps.demo.drawings import MOST_POINTS, parsed, rendered
from metajax.apps.demo.server import MOST_BYTES, Server
from metajax.data.inputs.preparation import Pictures
from tests.helpers import KEY, assert_close

GREY = Pictures((28, 28, 1), light_ink=True)
ANGLES = np.linspace(0, 2 * np.pi, 17)
RING = [(0.5 + 0.3 * np.c_[np.cos(ANGLES), np.sin(ANGLES)]).tolist()]
CROSS = [[[0.2, 0.2], [0.8, 0.8]], [[0.8, 0.2], [0.2, 0.8]]]
STEP = [[[0.2, 0.8], [0.5, 0.8], [0.5, 0.2], [0.8, 0.2]]]
GOOD = {"examples": [RING, CROSS, STEP], "query": CROSS}


def smaller(drawing):
    return [[[0.1 + 0.7 * x, 0.2 + 0.6 * y] for x, y in stroke] for stroke in drawing]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = {"width": 16, "train_ways": 6, "tasks_per_step": 1, "validation_episodes": 2}
    mj.recipes.train(folder, "protonet", "glyphs", steps=60, **options)
    return folder


@pytest.fixture(scope="module")
def url(run):
    with subprocess.Popen([sys.executable, "-m", "metajax", "demo", run], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def post(url, body, path="/predict", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", path, body, {"Content-Type": "application/json", **headers})
    with connection.getresponse() as response:
        return response.status, json.load(response)


def test_the_answer_is_the_learners_own(url, run):
    assert urlsplit(url).hostname == "127.0.0.1"
    learner, params, state, *_ = mj.recipes.open_run(run)
    x = np.stack([rendered(parsed(drawing, ""), GREY) for drawing in (RING, CROSS, smaller(STEP))])
    support = mj.Batch(x[:2], np.arange(2))
    first, second = jax.nn.softmax(jax.jit(lambda: learner.predict(learner.adapt(params, support, KEY, state), x))()[2])
    _, answer = post(url, {"examples": [RING, [], CROSS], "query": smaller(STEP)})
    assert_close(np.array(answer["probabilities"]), np.array([first, 0, second]), atol=1e-4)


REFUSED = {
    "cut short": (b'{"examples": [', {}, 400, "not JSON"),
    "not text": (b"\xff\xfe\x00", {}, 400, "not JSON"),
    "nested": (b"[" * 100_000, {}, 400, "not JSON"),
    "no query": ({"examples": []}, {}, 400, '"query"'),
    "one class": ({**GOOD, "examples": [RING, []]}, {}, 400, "at least two classes"),
    "seven classes": ({**GOOD, "examples": [RING] * 7}, {}, 400, "at most 6 drawings"),
    "empty stroke": ({**GOOD, "examples": [RING, [[]]]}, {}, 400, "example 2 must be a list of strokes"),
    "NaN": ({**GOOD, "query": [[[0.5, float("nan")]]]}, {}, 400, "from 0 to 1"),
    "too many points": ({**GOOD, "query": [[[0, 0]] * (MOST_POINTS + 1)]}, {}, 400, "the limit is 5000"),
    "too many bytes": (b" " * (4 * MOST_BYTES), {}, 413, "at most 2097152 bytes"),
    "no length": (b"", {"Content-Length": "-1"}, 411, "Content-Length"),
    "a form": (GOOD, {"Content-Type": "text/plain"}, 415, "application/json"),
    "another name": (GOOD, {"Host": "demo.invalid"}, 403, "Open the demo as"),
    "another path": (GOOD, {"path": "/elsewhere"}, 404, "/predict"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_request_is_refused_with_its_cause(url, name):
    body, options, status, message = REFUSED[name]
    answer = post(url, body, **options)
    assert (answer[0], message in answer[1]["error"]) == (status, True)
    assert post(url, GOOD)[0] == 200


@given(st.recursive(st.none() | st.floats(0, 1) | st.integers() | st.text(max_size=2), st.lists, max_leaves=6))
def test_any_json_is_answered_or_refused(url, value):
    for query in (value, [[[value, 0.5]]]):
        status, answer = post(url, {**GOOD, "query": query})
        assert (status, *answer) in [(200, "probabilities"), (400, "error")]


def test_a_drawing_is_centred_and_inked_like_the_data():
    bar = (((0.1, 0.9), (0.5, 0.9)),)
    grey = rendered(bar, GREY)
    rows, columns, _ = np.nonzero(grey > 0.4)
    assert (set(rows), columns.mean()) == ({13, 14}, pytest.approx(13.5, abs=0.6))
    assert_close(rendered(bar, Pictures((28, 28, 3), light_ink=False)), 1 - grey.repeat(3, -1))


@pytest.mark.parametrize(
    ("method", "choices", "shape"),
    [
        ("maml", {"norm": "transductive"}, (28, 28, 1)),
        ("anil", {}, (20, 24, 3)),
        ("parts", {}, (84, 84, 3)),
    ],
)
def test_other_learners_and_shapes_tell_queries_apart(method, choices, shape):
    spec = mj.recipes.resolve(method, "glyphs", width=8, **choices)
    spec = replace(spec, contents=replace(spec.contents, inputs=Pictures(shape, light_ink=shape[-1] == 1)))
    learner, batch = spec.learner(), mj.Batch(np.ones((5, *shape), "f"), np.arange(5))
    params = jax.jit(learner.init)(KEY, mj.Episode(batch, batch))
    classifier = DrawingClassifier(mj.recipes.Trained(learner, params, None, spec, 0))
    answers = np.array([classifier.answer({**GOOD, "query": query}) for query in GOOD["examples"]])
    assert answers.argmax(1).tolist() == [0, 1, 2]
    assert_close(answers.sum(1), 1)


def test_a_regression_and_a_taken_port_are_refused(url):
    with pytest.raises(mj.InputError, match="needs a run on images"):
        DrawingClassifier(
            mj.recipes.Trained(mj.maml(mj.models.MLP()), None, None, mj.recipes.resolve("maml", "sinusoid"), 0)
        )
    with pytest.raises(mj.InputError, match="Choose another"):
        Server(None, urlsplit(url).port)


@pytest.fixture
def page(url):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser.new_page(has_touch=True, viewport={"width": 1000, "height": 480})
        browser.close()


def draw(page, canvas, drawing, touch=False):
    """Yields after each move of the pen, once the page has its answer."""
    box, finger = canvas.bounding_box(), page.context.new_cdp_session(page)
    for stroke in drawing:
        for i, (x, y) in enumerate(stroke):
            point = {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}
            if touch:
                finger.send(
                    "Input.dispatchTouchEvent", {"type": "touchMove" if i else "touchStart", "touchPoints": [point]}
                )
            else:
                page.mouse.move(**point)
                if i == 0:
                    page.mouse.down()
            page.evaluate("new Promise(requestAnimationFrame)")
            page.wait_for_selector("#status[aria-busy=false]")
            yield page.eval_on_selector_all("progress", "bars => bars.map(bar => bar.value)")
        if touch:
            finger.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        else:
            page.mouse.up()


def test_drawing_in_a_browser_with_mouse_and_finger(url, page):
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(url)
    page.locator(".class input").nth(2).fill("<b>step</b>")
    for i, drawing in enumerate(GOOD["examples"]):
        list(draw(page, page.locator(".class canvas").nth(i), drawing, touch=i == 1))

    for label, touch in ((1, False), (2, True)):
        page.click("#query button")
        assert page.inner_text("#status") == "Now draw here."
        shown = list(draw(page, page.locator("#query canvas"), smaller(GOOD["examples"][label]), touch))
        assert len(np.unique(shown, axis=0)) == len(shown)  # each move changed the answer
        assert (np.argmax(shown[-1]), sum(shown[-1])) == (label, pytest.approx(1))
    assert page.inner_text("#status") == "It looks like <b>step</b>."

    while page.is_enabled("#add"):
        page.click("#add")
    assert page.locator(".class").count() == 6
    assert errors == []
    assert all(request.startswith(url) for request in requests)
