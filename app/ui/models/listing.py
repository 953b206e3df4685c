"""All that is on this machine, as the Models tab lists it."""

from dataclasses import dataclass
from pathlib import Path

from nybble.app.hosting.catalog import Catalog
from nybble.app.hosting.inventory import StoredModel, describe
from nybble.app.hosting.library import Library, LocalModel
from nybble.app.hosting.unusable import UnusableModel, unusable_models
from nybble.errors import RequestError


@dataclass(frozen=True)
class Listing:
    models: list[LocalModel]
    unusable: list[UnusableModel]
    missing_bases: dict[str, str]  # by the name of an adapter

    def find(self, name: str) -> StoredModel | UnusableModel:
        """A name is looked up, and never made into a path."""
        named: dict[str, StoredModel | UnusableModel] = {model.name: model for model in self.unusable if model.is_model}
        named |= {model.name: model.stored for model in self.models}
        if name in named:
            return named[name]
        raise RequestError(f"There is no model {name[:200]!r} on this machine.")


def read_listing(catalog: Catalog, library: Library, may_manage: bool) -> Listing:
    download_dir = catalog.first.options.download_dir
    models = library.models(with_pooling=True)
    paths = {model.stored.path for model in models}
    unusable = unusable_models(catalog.models_dir, download_dir) if may_manage else []
    bases = {model.name: model.stored.base for model in models if model.stored.base}
    return Listing(
        models,
        [model for model in unusable if model.path not in paths],
        {name: base for name, base in bases.items() if not describe(base, download_dir=download_dir)},
    )


def is_ours(model: StoredModel | UnusableModel, models_dir: Path | None) -> bool:
    """Whether to offer its removal. `plan_removal` has the last word."""
    if model.place == "folder":
        return models_dir is not None and model.path.absolute().is_relative_to(models_dir)
    return model.place == "hub"
