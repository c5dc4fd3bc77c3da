#!/usr/bin/env python3
"""Write the images that `diffusers` draws for the tests' cases.

Needs cargo, and `pip install diffusers opencv-python-headless peft scikit-learn torch transformers`.
"""

import argparse
import base64
import io
import itertools
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import diffusers
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import pictures
from fixture_files import figures_of, signs, write, write_tiny_models
from tiny_configs import Json

CIFAR = "google/ddpm-cifar10-32"
SCHEDULERS = {"ddpm": "DDPM", "ddim": "DDIM", "euler": "EulerDiscrete", "dpm++": "DPMSolverMultistep"}
WEIGHTS = "diffusion_pytorch_model.safetensors"
PROMPT = "The  CAT's dancing, in 1999: café!"
LATENTS = {"latent": [1, 4, 12, 20], "grey": [1, 1, 12, 20], "cifar": [1, 3, 32, 32], "odd": [1, 4, 9, 7]}
LORA_LAYERS = ("attn2.to_k", "attn1.to_out.0", "proj_in", "ff.net.2", "0.conv1", "q_proj", "out_proj", "fc1")
MERGES = ["c a", "ca t</w>", "t h", "th e</w>", "d o", "do g</w>", "i n", "in g</w>", "' s</w>"]
LETTERS = [chr(own) for own in [*range(33, 127), *range(161, 173), *range(174, 324)]]
TOKENS = [*LETTERS, *(own + "</w>" for own in LETTERS), *(own.replace(" ", "") for own in MERGES)]
TOKENS += ["<|startoftext|>", "<|endoftext|>"]

CONTROL: Json = {
    "in_channels": 4,
    "block_out_channels": [32, 64],
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "cross_attention_dim": 32,
    "attention_head_dim": 4,
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
}
UNET = CONTROL | {"sample_size": 16, "out_channels": 4, "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"]}
SECOND_UNET = UNET | {"attention_head_dim": [2, 4], "use_linear_projection": True, "upcast_attention": True}
VAE: Json = {
    "block_out_channels": [16, 32],
    "norm_num_groups": 8,
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
}
TEXT: Json = {
    "model_type": "clip_text_model",
    "vocab_size": len(TOKENS),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 77,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
BY_CLASS: Json = {
    "sample_size": [12, 20],
    "in_channels": 1,
    "out_channels": 1,
    "block_out_channels": [32, 48],
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "num_class_embeds": 3,
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
}
BETAS: Json = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
# As published: 1.5 and 2.1 name no spacing, and Turbo's is trailing.
NOISING = BETAS | {"clip_sample": False, "set_alpha_to_one": False, "steps_offset": 1}
STABLE: Json = {
    "sd1": (UNET, "quick_gelu", "<|endoftext|>", "PNDMScheduler", {"skip_prk_steps": True}),
    "sd2": (SECOND_UNET, "gelu", "!", "DDIMScheduler", {"prediction_type": "v_prediction"}),
    "turbo": (SECOND_UNET, "gelu", "!", "EulerDiscreteScheduler", {"timestep_spacing": "trailing"}),
}

GUIDED: Json = {"prompt": PROMPT, "latents": "latent.safetensors", "steps": 7, "guidance": 3.0}
CONTROLLED: Json = {"controlnet": "control", "control-image": "temple.png", "control-scale": 0.7}
FOR_EACH_SAMPLER: dict[str, Json] = {
    "1.5": GUIDED | {"model": "sd1", "negative-prompt": "the dog"},
    "2.1": GUIDED | {"model": "sd2"},
    "steered": GUIDED | CONTROLLED | {"model": "sd1", "lora": "lora.safetensors", "lora-scale": 0.6},
    "from an image": GUIDED | {"model": "sd1", "image": "temple.png", "strength": 0.6},
    "class": {"model": "classes", "prompt": "1", "latents": "grey.safetensors", "steps": 7, "guidance": 2.0}
    | {"negative-prompt": "2"},
    "real": {"model": CIFAR, "latents": "cifar.safetensors", "steps": 20},
}
CASES = {f"{name}, {way}": own | {"sampler": way} for name, own in FOR_EACH_SAMPLER.items() for way in SCHEDULERS} | {
    "turbo, one step": GUIDED | {"model": "turbo", "sampler": "euler", "steps": 1, "guidance": 0.0},
    "turbo, three steps": GUIDED | {"model": "turbo", "sampler": "euler", "steps": 3, "guidance": 0.0},
    "edges": GUIDED | CONTROLLED | {"model": "sd1", "sampler": "ddim", "canny": "100,200"},
    "odd sides": GUIDED | {"model": "sd1", "sampler": "ddim", "latents": "odd.safetensors"},
    "kohya": GUIDED | {"model": "sd1", "sampler": "ddim", "lora": "kohya.safetensors"},
}


def lora_files(files: Json) -> Json:
    """The same layers under the names of `diffusers` and under those of kohya's scripts."""
    plain: Json = {}
    kohya: Json = {}
    for part, short, file in [("unet", "lora_unet_", WEIGHTS), ("text_encoder", "lora_te_", "model.safetensors")]:
        for name, shape in files[f"sd1/{part}/{file}"].items():
            if (layer := name.removesuffix(".weight")).endswith(LORA_LAYERS):
                down, up, stem = [2, *shape[1:]], [shape[0], 2, 1, 1][: len(shape)], short + layer.replace(".", "_")
                plain |= {f"{part}.{layer}.lora_A.weight": down, f"{part}.{layer}.lora_B.weight": up}
                kohya |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up, f"{stem}.alpha": []}
    return {"lora.safetensors": plain, "kohya.safetensors": kohya}


def outline() -> Json:
    """Each file's text, JSON or tensors' shapes."""
    configs: Json = {}

    def note(file: str, model: Any, prefix: str = "") -> None:
        configs[file] = {prefix + name.removeprefix(prefix): [*own.shape] for name, own in model.state_dict().items()}

    def add(folder: str, kind: str, config: Json) -> None:
        configs[f"{folder}/config.json"] = config | {"_class_name": kind}
        note(f"{folder}/{WEIGHTS}", getattr(diffusers, kind)(**config))

    for name, (unet, activation, padding, scheduler, noising) in STABLE.items():
        add(f"{name}/unet", "UNet2DConditionModel", unet)
        add(f"{name}/vae", "AutoencoderKL", VAE)
        text = configs[f"{name}/text_encoder/config.json"] = TEXT | {"hidden_act": activation}
        encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig.from_dict(dict(text)))
        note(f"{name}/text_encoder/model.safetensors", encoder, "text_model.")
        configs[f"{name}/tokenizer/tokenizer_config.json"] = {"model_max_length": 77, "pad_token": padding}
        configs[f"{name}/tokenizer/vocab.json"] = {own: number for number, own in enumerate(TOKENS)}
        configs[f"{name}/tokenizer/merges.txt"] = "\n".join(["#version: 0.2", *MERGES, ""])
        configs[f"{name}/scheduler/scheduler_config.json"] = NOISING | noising | {"_class_name": scheduler}
        configs[f"{name}/model_index.json"] = {
            "_class_name": "StableDiffusionPipeline",
            "unet": ["diffusers", "UNet2DConditionModel"],
            "vae": ["diffusers", "AutoencoderKL"],
            "scheduler": ["diffusers", scheduler],
            "text_encoder": ["transformers", "CLIPTextModel"],
            "tokenizer": ["transformers", "CLIPTokenizer"],
            "safety_checker": [None, None],
            "feature_extractor": [None, None],
        }
    add("control", "ControlNetModel", CONTROL | {"conditioning_embedding_out_channels": [8, 16]})
    add("classes/unet", "UNet2DModel", BY_CLASS)
    configs["classes/scheduler/scheduler_config.json"] = {
        "_class_name": "DDPMScheduler",
        "beta_schedule": "squaredcos_cap_v2",
        "prediction_type": "v_prediction",
        "timestep_spacing": "trailing",
    }
    configs["classes/model_index.json"] = {
        "_class_name": "DDPMPipeline",
        "unet": ["diffusers", "UNet2DModel"],
        "scheduler": ["diffusers", "DDPMScheduler"],
    }
    configs |= lora_files(configs) | {f"{name}.safetensors": {"latents": own} for name, own in LATENTS.items()}
    first = {name: next(other for other, same in configs.items() if same == own) for name, own in configs.items()}
    return {"files": {name: own if first[name] == name else {"same_as": first[name]} for name, own in configs.items()}}


def gradients(folder: Path) -> list[list[float]]:
    """Of a U-Net's tensors, in the order of their names, for two images with inputs that follow a wave."""
    unet = diffusers.AutoModel.from_pretrained(str(folder), subfolder="unet")

    def wave(*shape: int) -> torch.Tensor:
        return torch.arange(int(np.prod(shape)), dtype=torch.float64).sin().float().view(shape)

    has_text = "cross_attention_dim" in unet.config
    sample = wave(6, 10, unet.config.in_channels).permute(2, 0, 1).expand(2, -1, -1, -1)
    with torch.enable_grad():
        given = wave(77, 32).expand(2, -1, -1) if has_text else torch.tensor([2, 0])
        output = unet(sample, torch.tensor([20, 700]), given).sample.permute(0, 2, 3, 1).flatten(1)
        (output * signs(output.shape[1])).sum().backward()
    return [figures_of(own.grad) for _, own in sorted(unet.named_parameters())]


def hones_noise(shape: torch.Size) -> Iterator[torch.Tensor]:
    """What `ddpm` adds in each step from seed 0: WyRand's numbers, made normal in pairs, pixel by pixel."""
    _, channels, height, width = shape
    states = (number * 0x2D358DCCAA6C78A5 % 2**64 for number in itertools.count(1))
    halves = (divmod(state * (state ^ 0x8BB84B93962EACC9), 2**64) for state in states)
    evenly = (((high ^ low) >> 1) / 2**63 for high, low in halves)
    while True:
        lengths, turns = np.fromiter(evenly, float, shape.numel()).reshape(-1, 2).T
        pairs = np.sqrt(-2 * np.log(1 - lengths)) * np.exp(2j * np.pi * turns)
        yield torch.tensor(pairs.view(float)).float().view(1, height, width, channels).permute(0, 3, 1, 2)


def of_pixels(pipeline: Any, case: Json, sample: torch.Tensor) -> Image.Image:
    """`DDPMPipeline`'s loop, which takes no latents, class or guidance itself."""
    scheduler, classes = pipeline.scheduler, [case[key] for key in ["prompt", "negative-prompt"] if key in case]
    scheduler.set_timesteps(case["steps"])
    sample = sample * scheduler.init_noise_sigma
    for time in scheduler.timesteps:
        scaled = scheduler.scale_model_input(sample, time)
        labels = [torch.tensor([int(own)]) for own in classes] or [None]
        own, *others = [pipeline.unet(scaled, time, label).sample for label in labels]
        output = others[0] + case["guidance"] * (own - others[0]) if others else own
        sample = scheduler.step(output, time, sample).prev_sample
    image: Image.Image = pipeline.numpy_to_pil((sample / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1).numpy())[0]
    return image


def draw(folder: Path, case: Json) -> Image.Image:
    source = case["model"] if case["model"] == CIFAR else folder / case["model"]
    pipeline, latents = diffusers.DiffusionPipeline.from_pretrained(source), load_file(folder / case["latents"])
    scheduler = getattr(diffusers, SCHEDULERS[case["sampler"]] + "Scheduler")
    pipeline.scheduler, fresh = scheduler.from_config(pipeline.scheduler.config), hones_noise(latents["latents"].shape)
    diffusers.schedulers.scheduling_ddpm.randn_tensor = lambda *_, **__: next(fresh)
    if not hasattr(pipeline, "vae"):
        return of_pixels(pipeline, case, latents["latents"])
    options = {"num_inference_steps": case["steps"], "guidance_scale": case["guidance"]} | latents
    if "controlnet" in case:
        control = diffusers.ControlNetModel.from_pretrained(folder / case["controlnet"])
        pipeline = diffusers.StableDiffusionControlNetPipeline(**pipeline.components, controlnet=control)
        guide: Image.Image = Image.open(folder / case["control-image"])
        if "canny" in case:
            guide = Image.fromarray(cv2.Canny(np.array(guide), *map(int, case["canny"].split(","))))
        options |= {"image": guide, "controlnet_conditioning_scale": case["control-scale"]}
    if "lora" in case:
        pipeline.load_lora_weights(folder, weight_name=case["lora"])
        options["cross_attention_kwargs"] = {"scale": case.get("lora-scale", 1.0)}
    if "image" in case:
        pipeline = diffusers.StableDiffusionImg2ImgPipeline(**pipeline.components)
        # It takes no latents, and draws from the VAE's distribution, of which hone takes the mean.
        noise, module = options.pop("latents"), diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion_img2img
        module.randn_tensor = lambda *_, **__: noise
        module.retrieve_latents = lambda output, **_: output.latent_dist.mode()
        options |= {"image": Image.open(folder / case["image"]), "strength": case["strength"]}
    else:
        options |= {"height": 24, "width": 40}  # For a control image; otherwise the latents decide.
    image: Image.Image = pipeline(case["prompt"], negative_prompt=case.get("negative-prompt"), **options).images[0]
    return image


def encoded(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def check_trained(hone: Path, folder: Path) -> None:
    for number, (left, top) in enumerate(np.ndindex(3, 4)):
        (place := folder / "data" / str(top % 2)).mkdir(parents=True, exist_ok=True)
        pictures.small_temple().crop((left, top, 32 + left, 20 + top)).save(place / f"{number}.png")
        (place / f"{number}.txt").write_text("the cat")
    stable, by_class = CASES["2.1, ddim"] | {"model": "sd1"}, CASES["class, ddim"]
    runs: Json = {
        "lora": (["sd1"], stable | {"lora": "lora/pytorch_lora_weights.safetensors"}),
        "whole": (["sd1", "--full"], stable | {"model": "whole"}),
        "new": (["classes/unet/config.json"], by_class | {"model": "new", "negative-prompt": "0"}),
    }
    for name, (source, case) in runs.items():
        tune = ["tune", "diffusion", *source, "--data", "data", "--steps", "20", "-o", name]
        options = [f"--{key}={own}" for key, own in case.items() if key not in {"model", "prompt"}]
        for words in [tune, ["imagine", case["model"], case["prompt"], *options, "--no-watermark", "-o", "own.png"]]:
            subprocess.run([hone, *words], cwd=folder, check=True, capture_output=True)
        apart = np.abs(np.asarray(Image.open(folder / "own.png"), int) - np.asarray(draw(folder, case))).max()
        print(f"{name}: {apart} grey level(s) apart")
        assert apart <= 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", metavar="HONE", help="only check that diffusers draws alike with what this trains")
    torch.set_grad_enabled(False)
    if hone := parser.parse_args().check:
        with tempfile.TemporaryDirectory() as parent:
            write_tiny_models(parent)
            return check_trained(Path(hone).resolve(), Path(parent, "diffusion"))
    write("diffusion", fixture := outline())
    with tempfile.TemporaryDirectory() as parent:
        write_tiny_models(parent)
        pictures.small_temple().save((folder := Path(parent, "diffusion")) / "temple.png")
        fixture["gradients"] = {name: gradients(folder / name) for name in ["sd1", "classes"]}
        images = {name: encoded(draw(folder, case)) for name, case in CASES.items()}
    write("diffusion", fixture | {"cases": CASES, "images": images})


if __name__ == "__main__":
    main()
