"""Renders docs/model-table.md: the parts that `patch` replaces in a tiny model of each type."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping

import transformers

import kernport
from every_model import CAUSAL_TYPES, UNBUILT, WRAPPERS, tiny_model

PARTS = "norms", "mlp", "rope", "loss", "experts", "attention", "layers"
VERSION = f"transformers {transformers.__version__}"


def parts_of(report: kernport.PatchReport) -> tuple[bool, ...]:
    return tuple(any(entry.part == part for entry in report.replaced) for part in PARTS)


def _table(found: Mapping[str, tuple[bool, ...]]) -> list[str]:
    groups = defaultdict(list)
    for name, parts in found.items():
        groups[parts].append(name)
    return [
        f"| {' | '.join(f'`{part}`' for part in PARTS)} | count | model types |",
        "| --- " * (len(PARTS) + 2) + "|",
        *(
            f"| {' | '.join('yes' if has else '' for has in parts)} | {len(names)} | {', '.join(names)} |"
            for parts, names in sorted(groups.items(), reverse=True)
        ),
    ]


def _paragraph(text: str, names: Iterable[str] = ()) -> str:
    return textwrap.fill(text + ", ".join(names), 140, break_on_hyphens=False)


def page(causal: Mapping[str, tuple[bool, ...]], wrappers: Mapping[str, tuple[bool, ...]]) -> str:
    lines = [
        "# Model types",
        "",
        _paragraph(
            f"What [`patch`](models.md#patch) replaces in each model type of {VERSION}. `make reference` "
            "writes this page from a tiny model of each, and a test holds their losses and gradients to the "
            "unpatched ones. A blank is a part that the model lacks, or one that is left: print the report "
            "for the reason. A yes is for at least one of its modules."
        ),
        "",
        "## As `AutoModelForCausalLM` loads them",
        "",
        *_table(causal),
        "",
        _paragraph("No tiny model was built for: ", sorted(UNBUILT & {*CAUSAL_TYPES})) + ".",
        "",
        "## As `AutoModelForImageTextToText` loads them",
        "",
        "These are the ones that are tested, among many.",
        "",
        *_table(wrappers),
    ]
    return "\n".join(lines) + "\n"


def render() -> str:
    transformers.logging.set_verbosity_error()
    return page(
        {name: parts_of(kernport.patch(tiny_model(name))) for name in CAUSAL_TYPES if name not in UNBUILT},
        {name: parts_of(kernport.patch(tiny_model(name, with_images=True))) for name in WRAPPERS},
    )
