"""The cache is shared with Hugging Face's own client."""

from pathlib import Path

from huggingface_hub import hf_hub_download, scan_cache_dir

from conftest import REAL_MODEL


def test_the_python_client_finds_what_we_downloaded(hone, tmp_path):
    hone("inspect", REAL_MODEL, HF_HUB_CACHE=str(tmp_path))
    cache = scan_cache_dir(tmp_path)
    assert not cache.warnings and [repo.repo_id for repo in cache.repos] == [REAL_MODEL]
    weights = hf_hub_download(REAL_MODEL, "model.safetensors", cache_dir=tmp_path, local_files_only=True)
    assert Path(weights).stat().st_size == 269_060_552


def test_we_find_what_the_python_client_downloaded(hone):
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]:
        hf_hub_download(REAL_MODEL, name)
    assert hone("inspect", REAL_MODEL, HF_HUB_OFFLINE="1")["parameters"] == 134_515_008
