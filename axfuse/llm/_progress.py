"""The bar that shows how far downloading, loading and compiling have come."""

from typing import Any

from tqdm import tqdm


class Progress(tqdm):
    """It shows only in a terminal, and leaves nothing behind."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)  # which some releases of huggingface_hub pass, and tqdm refuses
        super().__init__(*arguments, **options | {"disable": None, "leave": False})
