#!/usr/bin/env python3
"""Drive a running `hone serve` through a short side-by-side chat in Chromium, and save a picture of its page."""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# These give the charts a history. Only the reply to the last prompt is in the picture.
WARM_UP = ["Why is the sky blue?", "Explain a hash table in one paragraph.", "List three uses of a whetstone."]
PROMPT = "Write a Python function that reverses a string, and explain it in one sentence."
REPLY_TIMEOUT_MS = 180_000


def ask(page: Page, prompt: str) -> None:
    page.locator("#new-chat").click()
    page.locator("#prompt").fill(prompt)
    page.locator("#send").click()
    expect(page.locator('.reply[aria-busy="false"]')).to_have_count(2, timeout=REPLY_TIMEOUT_MS)
    if errors := page.locator(".reply .error:visible").all_inner_texts():
        raise SystemExit(f"The server refused the chat: {errors[0]}")


def chat(page: Page, prompt: str) -> None:
    expect(page.locator("#status")).to_have_text("Connected")
    page.locator("#compare").click()
    page.locator("#show-settings").click()
    for label, value in {"Temperature": "0.3", "Max tokens": "256", "Seed": "1"}.items():
        page.get_by_label(label).fill(value)
    page.locator("#show-settings").click()
    page.wait_for_timeout(1500)
    for text in [*WARM_UP, prompt]:
        ask(page, text)
    page.locator("#transcript").evaluate("transcript => transcript.scrollTo(0, 0)")
    page.locator("#prompt").blur()
    page.mouse.move(0, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the server, which should have two chat models and no API key")
    parser.add_argument("output", type=Path, help="the PNG file to write")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--dark", action="store_true")
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)
        page = browser.new_page(
            viewport={"width": 1280, "height": 760},
            device_scale_factor=1.5,
            color_scheme="dark" if arguments.dark else "light",
        )
        page.goto(arguments.url)
        chat(page, arguments.prompt)
        page.screenshot(path=arguments.output)
        browser.close()


if __name__ == "__main__":
    main()
