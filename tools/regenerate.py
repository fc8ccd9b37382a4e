"""Writes the files that follow from the source. `make reference` runs it, and a test holds them current."""

from pathlib import Path

import op_reference
import op_stub
import public_api

ROOT = Path(__file__).parents[1]
PUBLIC_API = "docs/public-api.txt"
RENDERERS = {
    "core/kernport/ops.pyi": op_stub.render,
    "docs/op-reference.md": op_reference.render,
    PUBLIC_API: public_api.render,
}


def main() -> None:
    texts = {name: render() for name, render in RENDERERS.items()}
    if lost := public_api.lost_lines((ROOT / PUBLIC_API).read_text("utf-8"), texts[PUBLIC_API]):
        raise SystemExit(
            "\n  ".join(["Nothing was written, because these are public and have to stay:", *lost])
        )
    for name, text in texts.items():
        (ROOT / name).write_text(text, "utf-8")


if __name__ == "__main__":
    main()
