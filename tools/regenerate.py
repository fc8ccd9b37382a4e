"""Writes the files that follow from the source. `make reference` runs it, and a test holds them current."""

from collections.abc import Callable
from pathlib import Path

import kit_reference
import op_reference
import op_stub
import public_api

ROOT = Path(__file__).parents[1]
OP_REFERENCE, PUBLIC_API = "docs/op-reference.md", "docs/public-api.txt"
MODEL_TABLE = "docs/model-table.md"
RENDERERS = {
    "core/kernport/ops.pyi": op_stub.render,
    "docs/kernel-kit.md": kit_reference.render,
    OP_REFERENCE: op_reference.render,
    PUBLIC_API: public_api.render,
}


def written(name: str) -> str:
    return (ROOT / name).read_text("utf-8")


def stable_tier(text_of: Callable[[str], str]) -> str:
    """The list, with the ops' signatures from their reference page."""
    return text_of(PUBLIC_API) + public_api.op_signatures(text_of(OP_REFERENCE))


def main() -> None:
    texts = {name: render() for name, render in RENDERERS.items()}
    if lost := public_api.lost_lines(stable_tier(written), stable_tier(texts.__getitem__)):
        raise SystemExit(
            "\n  ".join(["Nothing was written, because these are stable and have to stay:", *lost])
        )
    import model_table  # which needs transformers, and a test of its own

    for name, text in (texts | {MODEL_TABLE: model_table.render()}).items():
        (ROOT / name).write_text(text, "utf-8")


if __name__ == "__main__":
    main()
