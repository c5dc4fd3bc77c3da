#!/usr/bin/env python3
"""Sign images by `imagine` and `serve`, and read them with `inspect` and with C2PA's own library.

HONE must have the feature c2pa. Needs openssl, and `pip install c2pa-python pillow`.
"""

import argparse
import base64
import io
import json
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import c2pa
from PIL import Image

sys.path.append(str(Path(__file__).resolve().parent.parent / "benchmarks"))
from live_server import running

MODEL = "google/ddpm-cifar10-32"
SIGNING = ["--sign-cert", "own.pem", "--sign-key", "own.key"]
P256 = "ec -pkeyopt ec_paramgen_curve:P-256"
KEYS = [P256, "ec -pkeyopt ec_paramgen_curve:P-384", "ec -pkeyopt ec_paramgen_curve:P-521", "ed25519", "rsa:2048"]


def write_credentials(folder: Path, key: str) -> None:
    """A signer under a new root."""
    root = f"-newkey {P256} -keyout root.key -out root.pem -subj /O=Root/CN=Root"
    own = f"""-newkey {key} -keyout own.key -out own.pem -subj /O=Studio/CN=Studio -CA root.pem -CAkey root.key
        -addext basicConstraints=critical,CA:FALSE -addext keyUsage=critical,digitalSignature
        -addext extendedKeyUsage=emailProtection"""
    for words in [root, own]:
        subprocess.run(
            ["openssl", "req", "-x509", "-nodes", *words.split()], cwd=folder, check=True, capture_output=True
        )


def with_other_seed(file: bytes) -> bytes:
    """Still a sound PNG file, but its settings have been changed."""
    start = file.index(b"iTXthone")
    end = start + 4 + int.from_bytes(file[start - 4 : start])
    chunk = file[start:end].replace(b'"seed":3', b'"seed":4')
    return file[:start] + chunk + zlib.crc32(chunk).to_bytes(4) + file[end + 4 :]


def read_both_ways(hone: Path, folder: Path, file: bytes) -> tuple[Any, Any]:
    (folder / "read.png").write_bytes(file)
    own = json.loads(subprocess.check_output([hone, "inspect", "read.png", "--json"], cwd=folder))
    with c2pa.Reader("image/png", io.BytesIO(file)) as reader:
        return own, json.loads(reader.json())


def check(hone: Path, folder: Path, file: bytes, name: str) -> None:
    Image.open(io.BytesIO(file)).load()
    own, peer = read_both_ways(hone, folder, file)
    said = {one["label"]: one["data"] for one in peer["manifests"][peer["active_manifest"]]["assertions"]}
    assert (own["c2pa"]["state"], own["c2pa"]["signer"], peer["validation_state"]) == ("valid", "Studio", "Valid")
    assert own["watermark"] and said["hone.settings"] == own["settings"]
    assert said["c2pa.actions.v2"]["actions"][0]["digitalSourceType"] == own["digital_source_type"]
    own, peer = read_both_ways(hone, folder, with_other_seed(file))
    assert (own["settings"]["seed"], own["c2pa"]["state"], peer["validation_state"]) == (4, "invalid", "Invalid")
    print(f"{name}: valid for both, and invalid for both after a change")


def served(hone: Path, folder: Path) -> bytes:
    with running(str(hone), MODEL, "--sign-cert", folder / "own.pem", "--sign-key", folder / "own.key") as server:
        made = server.json("/v1/images/generations", {"prompt": "", "steps": 2, "seed": 3})
    return base64.b64decode(made["data"][0]["b64_json"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hone", type=Path)
    hone = parser.parse_args().hone.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for key in KEYS:
            write_credentials(folder, key)
            words = ["imagine", MODEL, "--steps", "2", "--seed", "3", "-o", "own.png", *SIGNING]
            subprocess.run([hone, *words], cwd=folder, check=True)
            check(hone, folder, (folder / "own.png").read_bytes(), f"imagine, {key}")
        check(hone, folder, served(hone, folder), "serve")
        grid = ["eval", "images", MODEL, "--steps", "1", "--samples", "1", "--save", "grid", *SIGNING]
        signers = set()
        for _ in range(2):
            write_credentials(folder, P256)
            subprocess.run([hone, *grid], cwd=folder, check=True, capture_output=True)
            peer = read_both_ways(hone, folder, next((folder / "grid").rglob("00000.png")).read_bytes())[1]
            signers.add(peer["manifests"][peer["active_manifest"]]["signature_info"]["cert_serial_number"])
        assert len(signers) == 2
        print("eval images: a new certificate signs anew")


if __name__ == "__main__":
    main()
