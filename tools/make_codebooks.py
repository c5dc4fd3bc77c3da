#!/usr/bin/env python3
"""Write the codebooks of GGUF's IQ1, IQ2 and IQ3 types for the kernels, as the `gguf` package defines them."""

import textwrap
from pathlib import Path

from gguf import quants

OUTPUT = Path(__file__).resolve().parent.parent / "crates/hone-kernels/src/format/codebook/codebooks.txt"
HEADING = "The codebooks are part of the GGUF format, and were designed for ggml. tools/make_codebooks.py writes this."


def paragraph(name: str) -> str:
    kind = getattr(quants, name)
    kind.init_grid()
    words = ["".join(str(kind.grid_map.index(level)) for level in entry) for entry in kind.grid[0, 0]]
    return f"{name} {' '.join(map(str, kind.grid_map))}\n{textwrap.fill(' '.join(words), 120)}"


if __name__ == "__main__":
    names = ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
    OUTPUT.write_text("\n\n".join([HEADING, *map(paragraph, names)]) + "\n")
