"""Makes the predictor that a model's settings name: a ready-made kind, or the user's class."""

import os
import pkgutil
import sys
from pathlib import Path

from batchwell.config import environment
from batchwell.config.settings import KINDS, ModelSettings
from batchwell.errors import ModelLoadError, suggest
from batchwell.predictor import Predictor
from batchwell.system import stages
from batchwell.weights import detection, sources


def construct(settings: ModelSettings, folder: Path) -> tuple[Predictor, str | None]:
    """The predictor, not yet loaded, and its kind if it is a ready-made one."""
    if settings.predictor:
        return _users_class(settings.predictor, folder)(**settings.options), None
    names, fetched = settings.sources, None
    if settings.kind is None:
        fetched = [sources.load(name, folder, settings.trust_remote_code) for name in names]
        kind = detection.choose(fetched[0].path, lambda: sources.task(names[0], fetched[0]))
        settings = settings.of_kind(kind, f'Its files say that its kind is "{kind}"')
    stages.announce("loading")
    make = pkgutil.resolve_name(KINDS[str(settings.kind)])
    predictor = make(settings, folder, **settings.options)
    predictor.fetched = fetched
    return predictor, settings.kind


def _users_class(name: str, folder: Path) -> type[Predictor]:
    stages.announce("loading")
    folders = list(dict.fromkeys([os.fspath(folder), os.fspath(Path.cwd())]))
    callers = os.environ.get(environment.IMPORT_PATH, "").split(os.pathsep)
    callers = [each for each in callers if each and each not in sys.path]
    # A class that a script has passed must be found where that script found it.
    is_callers = os.environ.get(environment.ONLY_MODEL) == name
    sys.path[:0] = [*callers, *folders] if is_callers else [*folders, *callers]
    try:
        found = pkgutil.resolve_name(name)
    except ModuleNotFoundError as error:
        if not name.startswith((f"{error.name}:", f"{error.name}.")):
            raise
        raise ModelLoadError(
            f"There is no module {error.name!r} in {' or '.join(folders)}, nor an installed one."
        ) from None
    except AttributeError as error:
        module, _, wanted = name.partition(":")
        if error.obj is None or error.obj is not sys.modules.get(module) or error.name != wanted:
            raise
        classes = [n for n, each in vars(error.obj).items() if _is_predictor(each)]
        choices = suggest(wanted, set(classes) - {Predictor.__name__})
        raise ModelLoadError(f"The module {module!r} has no class {wanted!r}. {choices}") from None
    if not _is_predictor(found):
        raise ModelLoadError(f"{name} must be a subclass of batchwell.Predictor.")
    return found


def _is_predictor(found: object) -> bool:
    return isinstance(found, type) and issubclass(found, Predictor)
