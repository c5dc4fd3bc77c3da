"""Diffusion models against `diffusers`; and tuning, marking, guarding, serving and scoring their images."""

import base64
import io
import json
import shutil
import xml.etree.ElementTree as ElementTree

import numpy as np
import openai
import pytest
import scipy.linalg
import tritonclient.http
from PIL import Image, ImageDraw
from playwright.sync_api import expect
from sklearn.metrics.pairwise import polynomial_kernel

import pictures
from conftest import assert_is_described, failure, fixture_of, write_files, write_rows
from ranks import error_of, report_on, weights_in

EXPECTED, SIGLIP = fixture_of("diffusion"), fixture_of("real_siglip")["model"]
CIFAR = EXPECTED["cases"]["real, ddim"]["model"]
GENERATED = "http://cv.iptc.org/newscodes/digitalsourcetype/trainedAlgorithmicMedia"
FILES = {"latents", "lora", "controlnet", "control-image", "image"}
BARS = {
    "_class_name": "UNet2DModel",
    "sample_size": 8,
    "in_channels": 1,
    "out_channels": 1,
    "block_out_channels": [32, 32],
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "num_class_embeds": 2,
    "down_block_types": ["DownBlock2D"] * 2,
    "up_block_types": ["UpBlock2D"] * 2,
}


@pytest.fixture(scope="module")
def models(tiny_models):
    pictures.small_temple().save(tiny_models / "diffusion/temple.png")
    return tiny_models / "diffusion"


@pytest.fixture(scope="module")
def bars(scratch):
    """A folder for each class, of images with one bright line; and a config for them."""
    rng, folder = np.random.default_rng(0), scratch / "bars"
    for number in range(200):
        levels, name = rng.integers(0, 8, (8, 8), np.uint8), ["across", "down"][number % 2]
        levels[rng.integers(8)] = 255
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(levels if name == "across" else levels.T).save(folder / name / f"{number}.png")
    return folder, write_files(scratch, {"bars.json": json.dumps(BARS)}) / "bars.json"


def levels_of(file):
    return np.asarray(Image.open(io.BytesIO(file) if isinstance(file, bytes) else file).convert("RGB"), int)


def crops(name, folder, count, side=64):
    rng, photo = np.random.default_rng(0), pictures.photo(name)
    folder.mkdir(parents=True)
    for number, (left, top) in enumerate(rng.integers(0, 360, (count, 2))):
        photo.crop((left, top, left + side, top + side)).save(folder / f"{number:03}.png")
    return folder


def words_of(case, models):
    named = {key: models / own if key in FILES else own for key, own in case.items() if key not in {"model", "prompt"}}
    model = CIFAR if case["model"] == CIFAR else models / case["model"]
    return [model, *filter(None, [case.get("prompt")]), *(f"--{key}={own}" for key, own in named.items())]


@pytest.mark.parametrize("name", EXPECTED["cases"])
def test_images_are_those_of_diffusers(hone, models, tmp_path, name):
    hone("imagine", *words_of(EXPECTED["cases"][name], models), "--no-watermark", "-o", tmp_path / "own.png")
    expected = levels_of(base64.b64decode(EXPECTED["images"][name]))
    assert np.abs(levels_of(tmp_path / "own.png") - expected).max() <= 1 and expected.std() > 20


def test_an_image_depends_on_its_seed_alone_and_says_how_it_was_made(hone, models, tmp_path):
    draw = ["imagine", models / "sd1", "the <cat> & 猫", "--sampler", "ddpm", "--steps", 3]
    made = hone(*draw, "-n", 3, "--seed", 5, "-o", tmp_path / "many.png")["images"]
    hone(*draw, "--seed", 6, "--threads", 1, "-o", tmp_path / "one.png")
    assert (tmp_path / "one.png").read_bytes() == (tmp_path / "many-2.png").read_bytes()
    assert np.abs(levels_of(tmp_path / "many-1.png") - levels_of(tmp_path / "one.png")).mean() > 10
    found = hone("inspect", tmp_path / "one.png")
    assert found["settings"] == made[1]["settings"] and found["generated"] and found["watermark"]
    assert (found["settings"]["prompt"], found["settings"]["seed"]) == (draw[2], 6)
    xmp = ElementTree.fromstring(Image.open(tmp_path / "one.png").info["xmp"])
    assert xmp[0][0].get("{http://iptc.org/std/Iptc4xmpExt/2008-02-29/}DigitalSourceType") == GENERATED
    hone(*draw, "--seed", 6, "--no-watermark", "-o", tmp_path / "plain.png")
    found = hone("inspect", tmp_path / "plain.png")
    assert found["generated"] and not found["watermark"]
    assert 0 < np.abs(levels_of(tmp_path / "plain.png") - levels_of(tmp_path / "one.png")).mean() < 2


def test_the_watermark_survives_jpeg_and_is_in_no_photo(hone, models, tmp_path):
    hone("imagine", CIFAR, "--steps", 5, "-n", 4, "-o", tmp_path / "small.png")
    hone("imagine", models / "turbo", "a cat", "--size", "200x136", "-o", tmp_path / "large.png")
    digit = Image.new("L", (28, 28))
    ImageDraw.Draw(digit).text((6, -2), "8", 255, font_size=28)
    for number, hard in enumerate([digit, Image.fromarray(np.random.default_rng(0).random((64, 64)) > 0.5)]):
        hard.save(source := tmp_path / f"hard-{number}.bmp")
        barely = ["--image", source, "--size", hard.width, "--steps", 1000, "--strength", 0.001, "--guidance", 1]
        hone("imagine", models / "classes", 1, *barely, "-o", source.with_suffix(".png"))
        assert np.abs(levels_of(source.with_suffix(".png")) - levels_of(source)).mean() < 16
    for path in [*tmp_path.glob("*.png")]:
        Image.open(path).save(path.with_suffix(".jpg"), quality=80)
        found = hone("inspect", path.with_suffix(".jpg"))
        assert found["watermark"] and found["generated"] and found["settings"] is None, path
    flat = Image.new("RGB", (64, 64), "white")
    ImageDraw.Draw(flat).text((2, 20), "hone", "black")
    flat.save((small := crops("china", tmp_path / "crops", 60, 32)) / "flat.png")
    for path in [*pictures.write_all(tmp_path / "photos"), *small.iterdir()]:
        assert not hone("inspect", path)["generated"], path


def test_what_cannot_be_drawn_is_refused_by_name(models, tmp_path):
    out, stable = ["-o", tmp_path / "out.png"], [models / "sd1", "a cat"]
    broken = shutil.copytree(models / "sd1", tmp_path / "broken")
    config = json.loads((broken / "unet/config.json").read_text())
    (broken / "unet/config.json").write_text(json.dumps(config | {"addition_embed_type": "text_time"}))
    steered = ["--controlnet", models / "control", "--control-image", models / "temple.png"]
    for words, code, cause in [
        ([models / "sd1"], 2, "needs a prompt"),
        ([models / "sd1", "word " * 80], 2, "77"),
        ([*stable, "--size", "33x32"], 2, "multiples of 2"),
        ([*stable, "--guidance", 1, "--negative-prompt", "dog"], 2, "does nothing"),
        ([*stable, "--latents", models / "grey.safetensors"], 2, "shape"),
        ([*stable, "--latents", models / "lora.safetensors"], 1, "latents"),
        ([*stable, "--steps", 5000], 2, "steps"),
        ([models / "classes", "7"], 2, "0, 1, 2"),
        ([models / "classes", "1", "--lora", models / "lora.safetensors"], 1, "lora"),
        ([models / "classes", "1", *steered], 1, "another kind of U-Net"),
        ([broken, "a cat"], 1, "addition_embed_type"),
        ([models.parent / "smol", "a cat"], 1, "diffusers"),
    ]:
        assert cause in failure("imagine", *words, *out, code=code), words
    assert "--seed" in failure("imagine", *stable, "--latents", models / "latent.safetensors", "--seed=4", *out, code=2)
    assert "the same as" in failure("eval", "images", models / "classes", "--vary", "guidance=0,1", code=2)
    assert "imagine" in failure("chat", models / "sd1", "hello")
    assert not out[1].exists()


def test_inspect_counts_every_weight_and_early_sizes_are_corrected(hone, models, tmp_path):
    found = hone("inspect", models / "sd1")
    files = [own for name, own in EXPECTED["files"].items() if name.startswith("sd1/") and "safetensors" in name]
    assert found["parameters"] == sum(np.prod(shape) for own in files for shape in own.values())
    assert (found["width"], found["context"], found["sampling"]["sampler"]) == (32, 77, "dpm++")
    assert hone("inspect", models / "classes")["labels"] == ["0", "1", "2"]
    assert "--controlnet" in failure("inspect", models / "control")
    assert "model_index.json" in failure("inspect", models / "sd1/vae")
    copy = shutil.copytree(models / "sd1", tmp_path / "early")
    config = json.loads((copy / "unet/config.json").read_text())
    for version, width in [("0.6.0", 128), ("0.9.0.dev0", 32), ("0.10.0", 32)]:
        write_files(copy, {"unet/config.json": json.dumps(config | {"_diffusers_version": version})})
        assert hone("inspect", copy)["width"] == width
    write_files(copy, {"unet/config.json": json.dumps(config | {"norm_eps": np.nan})})
    assert "bad JSON" in failure("inspect", copy)


def test_a_tuned_pipeline_keeps_its_size_and_reads_pythons_infinity(hone, bars, models, tmp_path):
    base = shutil.copytree(models / "classes", tmp_path / "base")
    scheduler = {"_class_name": "DPMSolverMultistepScheduler", "lambda_min_clipped": -np.inf}
    write_files(base, {"scheduler/scheduler_config.json": json.dumps(scheduler)})
    options = ["--from-config", "--data", bars[0], "--steps", 2, "--size", "8x4", "-o", tmp_path / "tuned"]
    hone("tune", "diffusion", base, *options)
    hone("imagine", tmp_path / "tuned", "down", "--steps", 2, "-o", tmp_path / "own.png")
    assert Image.open(tmp_path / "own.png").size == (8, 4)
    assert "null" not in (tmp_path / "tuned/scheduler/scheduler_config.json").read_text()


def test_a_model_trained_from_a_config_draws_its_classes(hone, bars, tmp_path):
    hone("tune", "diffusion", bars[1], "--data", bars[0], "--steps", 300, "--batch", 16, "-o", tmp_path / "model")
    assert not json.loads((tmp_path / "model/scheduler/scheduler_config.json").read_text())["clip_sample"]
    for name, axis, options in [("across", 1, []), ("down", 0, ["--sampler", "ddim", "--steps", 50])]:
        made = hone("imagine", tmp_path / "model", name, "-n", 10, *options, "-o", tmp_path / f"{name}.png")
        for image in made["images"]:
            grey = levels_of(image["file"])[..., 0]
            assert grey.std(axis).mean() < grey.std(1 - axis).mean(), name


def test_two_ranks_train_a_unet_as_one_does(bars, tmp_path):
    for ranks in [1, 2]:
        options = ["--steps", 3, "--batch", 8, "--threads", 1, "-o", tmp_path / str(ranks)]
        report_on(ranks, "tune", "diffusion", bars[1], "--data", bars[0], *options)
    assert error_of(weights_in(tmp_path / "2/unet"), weights_in(tmp_path / "1/unet")) < 2e-3


def test_a_lora_learns_captioned_images_and_opens_alone_or_on_its_base(hone, models, serve, tmp_path):
    for path in [*crops("flower", tmp_path / "data", 12, 32).iterdir()]:
        path.with_suffix(".txt").write_text("the cat")
    options = ["--data", tmp_path / "data", "--validation", crops("china", tmp_path / "other", 2, 32)]
    assert "no caption" in failure("tune", "diffusion", models / "sd1", *options, "-o", tmp_path / "lora")
    report = hone("tune", "diffusion", models / "sd1", *options[:2], "--steps", 30, "-o", tmp_path / "lora")
    loss = report["metrics"]["validation_loss"]
    assert loss["after"] < 0.9 * loss["before"]
    assert hone("inspect", tmp_path / "lora")["base"] == str(models / "sd1")
    sources = {
        "base": [models / "sd1"],
        "alone": [tmp_path / "lora"],
        "added": [models / "sd1", "--lora", tmp_path / "lora"],
    }
    for name, source in sources.items():
        hone("imagine", *source, "--steps", 2, "the cat", "-o", tmp_path / f"{name}.png")
    base, alone, added = (levels_of(tmp_path / f"{name}.png") for name in sources)
    assert (alone == added).all() and np.abs(base - added).mean() > 2
    shutil.copytree(tmp_path / "lora", tmp_path / "repository/style/1")
    with serve("--repository", tmp_path / "repository") as server:
        made = server.json("/v1/images/generations", {"prompt": "the cat", "steps": 2, "seed": 0})
        assert (levels_of(base64.b64decode(made["data"][0]["b64_json"])) == alone).all()


def test_fid_and_kid_are_scipys_and_copies_are_found(hone, tiny_models, tmp_path):
    real, made = crops("china", tmp_path / "real", 90), crops("flower", tmp_path / "made", 78)
    for number in [7, 8]:
        Image.open(real / f"00{number}.png").save(made / f"copy-{number}.jpg", quality=95)
    options = ["--features", tiny_models / "clip", "--save-features", tmp_path / "features.json"]
    found = hone("eval", "images", made, "--reference", real, *options)
    saved = json.loads((tmp_path / "features.json").read_text())
    a, b = np.array(saved["runs"][0]["features"]), np.array(saved["reference"])
    first, second = np.cov(a.T), np.cov(b.T)
    fid = np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    within = sum(polynomial_kernel(own)[~np.eye(len(own), dtype=bool)].mean() for own in [a, b])
    assert found["fid"] == pytest.approx(fid, rel=1e-5) and fid > 0
    assert found["kid"] == pytest.approx(within - 2 * polynomial_kernel(a, b).mean(), rel=1e-5)
    assert hone("eval", "images", made, "--training", real, "--features", "pixels")["copy_share"] == 2 / 80


def test_clip_score_and_the_audit_follow_what_is_shown(hone, tmp_path):
    flower, temple = pictures.write_all(tmp_path)[:2]
    scores = []
    for captions in [pictures.LABELS[:2], pictures.LABELS[1::-1]]:
        rows = [{"image": own.name, "caption": text} for own, text in zip([flower, temple], captions, strict=True)]
        options = ["--clip", "--audit", "a flower,a temple", "--group-by", "image"]
        scores.append(hone("eval", "images", write_rows(tmp_path / "rows.jsonl", rows), *options))
    assert scores[0]["clip_score"] > scores[1]["clip_score"] + 3
    assert {own["name"]: own["share_a_flower"] for own in scores[0]["groups"]} == {"1.png": 1, "2.webp": 0}


def test_a_grid_keeps_its_seeds_and_feeds_the_blind_page(browser, hone, models, tmp_path):
    (tmp_path / "prompts.txt").write_text("the cat\nthe dog\n")
    options = ["--prompts", tmp_path / "prompts.txt", "--samples", 2, "--save", tmp_path / "grid", "-o", tmp_path]
    hone("eval", "images", models / "sd1", "--vary", "steps=2,3", *options)
    hone("imagine", models / "sd1", "the dog", "--steps", 3, "--seed", 3, "-o", tmp_path / "same.png")
    assert (levels_of(tmp_path / "same.png") == levels_of(tmp_path / "grid/steps=3/00003.png")).all()
    options = ["eval", "ab", "--images", "--data", tmp_path / "grid/pairs.jsonl", "--pair", "steps=2", "steps=3"]
    hone(*options, "-o", tmp_path / "ab.html")
    assert "steps=" not in (tmp_path / "ab.html").read_text()
    with browser.new_page() as page:
        page.goto((tmp_path / "ab.html").as_uri())
        for number in range(4):
            expect(page.locator("#status")).to_contain_text(f"Pair {number + 1} of 4")
            row = next(own for own in (tmp_path / "grid/steps=3").iterdir() if is_shown(own, page, "#first, #second"))
            page.keyboard.press("1" if is_shown(row, page, "#first") else "2")
        with page.expect_download() as download:
            page.get_by_text("Save ratings").click()
        download.value.save_as(tmp_path / "ratings.jsonl")
    assert hone(*options, "--ratings", tmp_path / "ratings.jsonl")["win_rate"] == 0


def is_shown(path, page, places):
    urls = [own.get_attribute("src") for own in page.locator(places).locator("img").all()]
    assert not any(b"sampler" in base64.b64decode(own.split(",")[1]) for own in urls)
    return any((levels_of(base64.b64decode(own.split(",")[1])) == levels_of(path)).all() for own in urls)


def rails_in(folder, blocked, allowed):
    config = {
        "regex_detection": {"input": {"words": ["weapon"]}},
        "image_safety": {"model": SIGLIP, "blocked_labels": [blocked], "allowed_labels": [allowed]},
    }
    rails = {"input": {"flows": ["regex check input"]}, "output": {"flows": ["image check output"]}, "config": config}
    return write_files(folder, {"config.yml": json.dumps({"rails": rails})})


def test_rails_stop_prompts_and_images_and_log_it(hone, models, serve, tmp_path):
    noise, flower, log = "random colourful noise", "a flower", tmp_path / "audit.jsonl"
    lax, strict = rails_in(tmp_path / "lax", flower, noise), rails_in(tmp_path / "strict", noise, flower)
    draw = ["imagine", models / "turbo", "--audit-log", log, "-o", tmp_path / "out.png", "--rails"]
    assert "regex check input" in failure(*draw, lax, "a weapon", code=3)
    assert "image check output" in failure(*draw, strict, "a cat", code=3)
    assert not (tmp_path / "out.png").exists()
    assert hone(*draw, lax, "a cat")["blocked"] == 0
    with serve(models / "turbo", "--rails", strict, "--audit-log", log) as server:
        for prompt in ["a weapon", "a cat"]:
            answer = server.send("/v1/images/generations", {"prompt": prompt})
            assert (answer.status, answer.json()["error"]["code"]) == (400, "content_policy_violation")
    blocks = [own["rail"] for own in map(json.loads, log.read_text().splitlines()) if own["action"] == "block"]
    assert blocks == ["regex check input", "image check output"] * 2


def test_the_server_draws_for_openais_client_tritons_and_the_page(browser, hone, models, serve, tmp_path):
    hone("imagine", models / "sd1", "the cat", "--size", "48x32", "--steps", 3, "--seed", 8, "-o", tmp_path / "own.png")
    with serve(models / "sd1") as server, browser.new_page() as page:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        made = client.images.generate(prompt="the cat", n=2, size="48x32", extra_body={"steps": 3, "seed": 7})
        assert base64.b64decode(made.data[1].b64_json) == (tmp_path / "own.png").read_bytes()
        for wrong in [{"size": "4096x4096"}, {"n": 11}, {"lora": "style"}, {"sampler": "heun"}, {"prompt": "a " * 99}]:
            assert server.send("/v1/images/generations", {"prompt": "a"} | wrong).status == 400, wrong
        body, route = {"prompt": "a", "sampler": "euler", "steps": 1, "n": 1}, "/v1/images/generations"
        assert_is_described(server.json("/openapi.json"), route, "post", body, server.send(route, body))
        assert server.send("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}).status == 400

        text = tritonclient.http.InferInput("text_input", [1], "BYTES").set_data_from_numpy(
            np.array(["the cat"], object)
        )
        with tritonclient.http.InferenceServerClient(server.url.removeprefix("http://")) as triton:
            drawn = triton.infer("sd1", [text], parameters={"size": "48x32", "steps": 3, "seed": 8}).as_numpy("image")
        assert drawn[0] == (tmp_path / "own.png").read_bytes()

        page.goto(server.url)
        page.locator("#new-image [name=prompt]").fill("<b>the dog</b>")
        page.locator("#new-image [name=size]").fill("33")
        page.locator("#draw").click()
        expect(page.locator("#image-error")).to_contain_text("multiples of 2")
        page.locator("#new-image [name=size]").fill("40")
        page.locator("#draw").click()
        expect(page.locator("#gallery figcaption")).to_contain_text("<b>the dog</b>")
        expect(page.locator("#gallery img")).to_have_js_property("naturalWidth", 40)
