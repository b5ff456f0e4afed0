"""A stock Chromium or Firefox, driven through WebDriver."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

WIDE, NARROW = (1280, 800), (360, 640)


def _on_path(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"no {names[0]} on PATH")


def start_chromium():
    options = webdriver.ChromeOptions()
    options.binary_location, options.enable_bidi = _on_path("chromium", "chromium-browser", "google-chrome"), True
    for flag in (
        "headless",
        "disable-gpu",
        "disable-quic",
        "disable-background-networking",
        "disable-component-update",
    ):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # it does not start as root otherwise
    return webdriver.Chrome(options, webdriver.ChromeService(_on_path("chromedriver")))


def start_firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = _on_path("firefox-esr", "firefox"), True
    options.add_argument("--headless")
    return webdriver.Firefox(options, webdriver.FirefoxService(_on_path("geckodriver")))


class Page:
    """The viewer, as a user handles it. Elements go by CSS selectors."""

    def __init__(self, driver):
        self.driver, self.errors = driver, []
        driver.command_executor.client_config.websocket_interval = 0.002  # it looks for each answer this often
        driver.script.add_javascript_error_handler(lambda error: self.errors.append(error.text))
        driver.set_window_size(WIDE[0] + 100, WIDE[1] + 200)

    def open(self, address, size=WIDE):
        self.driver.get("about:blank")
        self.resize(size)
        self.driver.get(address)
        return self

    def resize(self, size):
        """A window cannot be as narrow as a phone, but its viewport can."""
        viewport = dict(zip(("width", "height"), size))
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=viewport)
        self.wait_for(f"innerWidth === {size[0]}")

    def value(self, expression):
        """Through BiDi, because Firefox hides the page's own constants from a classic script."""
        return json.loads(self.driver.script.execute(f"async () => JSON.stringify(await ({expression}))")["value"])

    def wait_for(self, expression):
        WebDriverWait(self.driver, 20, 0.02).until(lambda _: self.value(expression), f"never true: {expression}")

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def text(self, selector):
        return self.find(selector).get_property("textContent")

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
        return self.driver.execute_script(script, selector)

    def listed(self, title):
        """The rows of the panel's list whose title starts so."""
        return self.texts(f'[aria-label^="{title}"] > *')

    def in_sight(self, selector):
        """Whether the element's middle is in the window, and nothing hides it."""
        script = """const { x, y, width, height } = arguments[0].getBoundingClientRect();
            return arguments[0].contains(document.elementFromPoint(x + width / 2, y + height / 2));"""
        return self.driver.execute_script(script, self.find(selector))

    def actions(self):
        return webdriver.ActionChains(self.driver, duration=0)

    def press(self, *keys):
        self.actions().send_keys(*keys).perform()

    def click_button(self, start):
        self.driver.find_element("xpath", f'//button[starts-with(., "{start}")]').click()

    def select(self, words):
        """Goes to the first match."""
        self.press("/", words, Keys.ENTER, Keys.ESCAPE)

    def labels(self):
        """What the next frame of the graph writes inside the canvas, as pairs of a text and its height in pixels."""
        return self.value("""new Promise((resolve) => {
            const canvas = document.getElementById("graph"), pen = canvas.getContext("2d"), written = [];
            pen.fillText = (text, x, y, ...rest) => {
              const matrix = pen.getTransform(), at = matrix.transformPoint({ x, y });
              const inside = at.x >= 0 && at.x <= canvas.width && at.y >= 0 && at.y <= canvas.height;
              if (inside) written.push([text, parseFloat(pen.font) * matrix.a]);
              CanvasRenderingContext2D.prototype.fillText.call(pen, text, x, y, ...rest);
            };
            graph.redraw();
            requestAnimationFrame(() => {
              delete pen.fillText;
              resolve(written);
            });
        })""")

    def wait_for_picture(self):
        """Until the canvas has its element's size and holds a drawing. It asks for no redraw."""
        self.wait_for("""((canvas) => canvas.width === canvas.clientWidth && canvas.width * canvas.height > 0 &&
            canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)
        )(document.getElementById("graph"))""")
