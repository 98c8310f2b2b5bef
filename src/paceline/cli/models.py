"""`paceline models`."""

from typing import Annotated

import typer

from paceline.cli.options import option, with_settings
from paceline.settings import Settings

models = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="List, download and remove models."
)

Names = Annotated[
    list[str],
    typer.Argument(metavar="MODEL...", help="A Hugging Face id, ID:Q4_K_M, a folder or a file."),
]


@models.command("list")
def list_models() -> None:
    """Show the models on this disk, with the sizes of their downloads and packed weights."""
    from paceline.capacity.reports.text import table
    from paceline.engine.sizing import size_text
    from paceline.models.sources.stored import Store

    stored = Store().models
    shown = [model for model in stored if model.is_for_paceline()]
    rows = [["Model", "Download", "Packed", "As"]]
    for model in shown:
        forms = sorted({form for entry in model.packed for form in entry.quantizations})
        download = size_text(model.download_bytes) if model.repository else "-"
        packed = size_text(model.packed_bytes) if forms else "-"
        rows.append([model.name, download, packed, ", ".join(forms)])
    downloads = size_text(sum(model.download_bytes for model in shown))
    rows.append(["Total", downloads, size_text(sum(model.packed_bytes for model in shown)), ""])
    none = "There are no models on this disk; `paceline models pull MODEL` downloads one."
    print(table(rows, left=(0, 3)) if shown else none)
    if others := len(stored) - len(shown):
        print(f"\nNot shown: {others} in the Hugging Face cache that Paceline cannot run.")


@models.command()
@with_settings("quantization", "threads")
def pull(names: Names, *, settings: Settings) -> None:
    """Download models and pack their weights, so that they start at once and with no network."""
    from paceline.engine.launch import launch

    for name in names:
        launch(name, settings).close()
        print(f"{name} is ready.")


@models.command()
def rm(
    names: Names,
    packed: Annotated[bool, option(None, "Keep the download.", "--packed")] = False,
) -> None:
    """Remove models' downloads and packed weights. Your own folders and files are never removed."""
    from paceline.engine.sizing import size_text
    from paceline.models.sources.stored import Store

    store = Store()
    found = {model.name: model for model in map(store.find, names)}  # a wrong name removes nothing
    for name in found:
        store = Store()  # a blob that two of them share goes with the second
        model = store.find(name)
        store.remove(model, only_packed=packed)
        removed = f"{size_text(model.packed_bytes)} of packed weights"
        if model.repository and not packed:
            print(f"Removed {name}: {size_text(model.download_bytes)} of downloads, {removed}.")
        else:
            print(f"Removed {removed}, and kept the files of {name}.")
