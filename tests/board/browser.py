"""A real TensorBoard on loopback, a reverse proxy before it, and the tab as a user sees it."""

import contextlib
import http.client
import http.server
import threading
import time
import urllib.parse

from playwright.sync_api import expect

from tests.cli.program import started
from tests.ranks import free_port

expect.set_options(timeout=30_000)
WIDE = {"width": 1300, "height": 800}
# Notes what is written on a canvas, and where, from the moment that it is sized for a new drawing.
_NOTE_TEXTS = """
const { fillText, scale } = CanvasRenderingContext2D.prototype;
CanvasRenderingContext2D.prototype.scale = function (...rest) { this.canvas.texts = []; scale.apply(this, rest); };
CanvasRenderingContext2D.prototype.fillText = function (text, x, y, ...rest) {
    this.canvas.texts?.push({ text, x, y, align: this.textAlign, width: this.measureText(text).width });
    fillText.call(this, text, x, y, ...rest);
};
"""


@contextlib.contextmanager
def tensorboard(folder, *flags, program=("-m", "tensorboard.main")):
    """Yields its port."""
    port = free_port()
    with started(*program, "--host=127.0.0.1", f"--port={port}", "--reload_interval=1", *flags, cwd=folder) as process:
        deadline = time.monotonic() + 90
        while f"http://127.0.0.1:{port}" not in process.output():
            assert process.poll() is None and time.monotonic() < deadline, process.output()
            time.sleep(0.1)
        yield port


@contextlib.contextmanager
def reverse_proxy(port, outer, inner):
    """Serves at `outer` what the port has at `inner`, as a notebook server or an ingress does. Yields the server."""

    class Forward(http.server.BaseHTTPRequestHandler):
        def forward(self):
            if self.server.down or not self.path.startswith(outer):
                self.send_error(502 if self.server.down else 404)
                return
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port), timeout=60)) as upstream:
                upstream.request(self.command, inner + self.path.removeprefix(outer), sent, dict(self.headers))
                response = upstream.getresponse()
                body = response.read()
            self.send_response_only(response.status)
            for header in response.getheaders():
                self.send_header(*header)
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_POST = forward

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        server.down = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Tab:
    """`tab("#id")` locates an element. `problems` collects errors, and requests beyond the page's own server."""

    def __init__(self, browser, address):
        self.address, self.problems, self.page = address, [], browser.new_page(viewport=WIDE)
        own = ("/".join(address.split("/")[:3]) + "/", "data:", "blob:")
        self.page.add_init_script(_NOTE_TEXTS)
        self.page.on("pageerror", lambda error: self.problems.append(error))
        self.page.on("request", lambda r: r.url.startswith(own) or self.problems.append(r.url))
        self.page.on(
            "response", lambda r: r.status in (400, 500) and "/gradlight/" in r.url and self.problems.append(r.url)
        )

    def __call__(self, selector, **options):
        return self.page.frame_locator("iframe").locator(selector, **options)

    def close(self):
        self.page.close()
        assert self.problems == []

    def open(self, **choices):
        keys = "".join(f"&gl.{key}={urllib.parse.quote(str(value), safe='')}" for key, value in choices.items())
        self.page.goto(f"{self.address}#gradlight{keys}")
        self.settle()

    def settle(self):
        """Waits until the page shows what was last chosen."""
        expect(self("#app")).to_have_attribute("aria-busy", "false")

    @property
    def choices(self):
        """Those in the URL."""
        self.settle()
        fragment = self.page.evaluate("location.hash")
        return {key.removeprefix("gl."): value for key, value in urllib.parse.parse_qsl(fragment[1:])}

    @property
    def texts(self):
        """What is written on the map."""
        self.settle()
        return self("#map").evaluate("canvas => canvas.texts")

    def text(self, text):
        return next(each for each in self.texts if each["text"] == text)

    def step_labels(self):
        """The steps on the axis, each with where it stands."""
        level = self.text("step")["y"]
        return [(int(t["text"]), t["x"]) for t in self.texts if t["y"] == level and t["align"] == "center"]

    def point(self, step, row):
        """The page's coordinates of a step in a run that is sampled evenly, and of a row by its label."""
        (first, left), *_, (last, right) = self.step_labels()[1:]
        box = self("#map").bounding_box()
        return box["x"] + left + (right - left) * (step - first) / (last - first), box["y"] + self.text(row)["y"]

    def colour_at(self, x, y):
        script = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
        return self("#map").evaluate(script, [x, y])

    def pixels(self, colour):
        script = """(canvas, colour) => {
            const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            let count = 0;
            for (let i = 0; i < data.length; i += 4) count += colour.every((value, k) => data[i + k] === value);
            return count;
        }"""
        self.settle()
        return self("#map").evaluate(script, colour)

    def value(self, statistic):
        """The cells of its row in the layer's table, one for each run."""
        return self("#values tr", has=self(f"#statistic-{statistic}")).locator("td:not(:has(canvas))")


class Page(Tab):
    """A saved report, or a page that has one in a frame. It may ask for nothing but itself."""

    def __init__(self, browser, address, framed=False):
        super().__init__(browser, address)
        self.page.on("request", lambda request: request.url == address or self.problems.append(request.url))
        self.page.on("console", lambda message: message.type == "error" and self.problems.append(message.text))
        self._root = self.page.frame_locator("iframe") if framed else self.page
        self.page.goto(address)
        self.settle()

    def __call__(self, selector, **options):
        return self._root.locator(selector, **options)
